"""Interrupted runs resume, and no command loses a file."""

import errno
import json
import os
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import torch

import compressor
from compressor.pipeline import preparation
from compressor.storage.locking import lock_directory
from compressor.training.phase import TrainingPhase
from tests.support import blocks
from tests.support.project import run_command, run_expecting_input_error, run_for_report

pytestmark = pytest.mark.usefixtures("project")
COMMAND = "compress net.py:mlp --data small.npz --macs 0.5 --epochs 12"


@pytest.fixture
def signal_after_steps(monkeypatch):
    """Send the process a signal once it has taken `steps` more steps."""
    step, pending = TrainingPhase.step, {}

    def step_and_count(*arguments):
        step(*arguments)
        pending["steps"] = pending.get("steps", 0) - 1
        if pending["steps"] == 0:
            os.kill(os.getpid(), pending["signal_number"])

    monkeypatch.setattr(TrainingPhase, "step", step_and_count)
    return lambda steps, signal_number=signal.SIGTERM: pending.update(
        steps=steps, signal_number=signal_number
    )


@pytest.mark.parametrize(
    "options",
    [
        {"macs": 0.3, "method": "l0"},
        {"params": 0.3, "method": "decore"},
        {"max_drop": 25, "method": "vid", "factorise": False},
    ],
    ids=lambda options: options["method"],
)
def test_repeatedly_interrupted_run_equals_uninterrupted_run(options, signal_after_steps):
    model, _ = blocks.assemble_model(["batch norm"], ["cross attention"])
    data = torch.randn(400, 3, 4, 4)

    def run_compress(**process_options):
        return compressor.compress(model, data, epochs=14, **options, **process_options)

    expected, stop_count = run_compress().path.read_bytes(), 0
    while True:
        signal_after_steps(5 + 3 * stop_count)
        try:
            result = run_compress(resume=stop_count > 0, overwrite=True)
            break
        except KeyboardInterrupt:
            stop_count += 1
    assert stop_count >= 3
    assert result.path.read_bytes() == expected
    assert not Path("run/gatecut-checkpoints").exists()


def test_run_with_present_classes_resumes_to_the_same_file(signal_after_steps):
    with np.load("small.npz") as data:
        np.savez("subset.npz", x=data["x"][data["y"] != 1], y=data["y"][data["y"] != 1])
    command = f"{COMMAND.replace('small', 'subset')} --classes present"
    run_for_report(f"{command} -o expected")
    signal_after_steps(5)
    assert run_command(command).exit_code == 143
    run_for_report("compress --resume")
    assert Path("run/model.onnx").read_bytes() == Path("expected/model.onnx").read_bytes()


def test_non_finite_scores_are_null_in_json_and_nan_after_resuming():
    def load_strict_json(text):
        return json.loads(text, parse_constant=lambda name: pytest.fail(f"{name} is not JSON"))

    with np.load("small.npz") as data:
        np.savez("overflow.npz", x=np.sign(data["x"]) * 3e38)
    command = "compress net.py:mlp --data small.npz --test overflow.npz --macs 0.5 --epochs 1"
    result = run_command(f"{command} --label-column none --task regression --json")
    report = load_strict_json(result.stdout)
    assert report == load_strict_json(Path("run/report.json").read_text())
    assert report["scores"]["test"]["value"] is None
    resumed = run_command("compress --resume")
    assert result.exit_code == resumed.exit_code == 3
    assert "nan" in resumed.stdout


def test_resume_names_changed_settings_model_and_data(signal_after_steps):
    signal_after_steps(5, signal.SIGINT)
    assert run_command(COMMAND).exit_code == 130
    assert "add --resume" in run_expecting_input_error(COMMAND)
    assert "--macs was 0.5 and is 0.4" in run_expecting_input_error(
        f"{COMMAND} --resume --macs 0.4"
    )
    assert "the model has changed" in run_expecting_input_error(
        f"{COMMAND.replace('mlp', 'wide')} --resume"
    )
    data = dict(np.load("small.npz"))
    data["x"][77, 7] += 1
    np.savez("edited.npz", **data)
    assert "the train data has changed" in run_expecting_input_error(
        f"{COMMAND} --resume --data edited.npz"
    )

    report = run_for_report("compress --resume")  # reads the stored config.toml
    assert report["goal"]["met"]
    assert run_for_report(f"{COMMAND} --resume") == report
    assert "--overwrite" in run_expecting_input_error(COMMAND)


def test_earlier_checkpoint_survives_full_disk_and_corruption(signal_after_steps, monkeypatch):
    def raise_disk_full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    run_for_report(f"{COMMAND} -o uninterrupted")
    for _ in range(2):
        signal_after_steps(4)
        assert run_command(f"{COMMAND} --resume").exit_code == 143
    latest, previous = (
        Path("run/gatecut-checkpoints/latest.pt"),
        Path("run/gatecut-checkpoints/previous.pt"),
    )
    before = latest.read_bytes(), previous.read_bytes()
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", raise_disk_full)
        assert "No space left" in run_command(f"{COMMAND} --resume").stderr
    assert (latest.read_bytes(), previous.read_bytes()) == before

    middle = len(before[0]) // 2
    latest.write_bytes(before[0][:middle] + b"damage" * 50 + before[0][middle + 300 :])
    shutil.copytree("run", "both_damaged")
    Path("both_damaged/gatecut-checkpoints/previous.pt").write_bytes(before[1][:middle])
    assert "damaged, with none before it" in run_expecting_input_error(
        f"{COMMAND} --resume -o both_damaged"
    )
    assert "latest.pt is damaged" in run_for_report(f"{COMMAND} --resume")["notes"][0]
    assert Path("run/model.onnx").read_bytes() == Path("uninterrupted/model.onnx").read_bytes()


def test_resume_reads_the_data_by_the_rules_of_the_checkpoint(signal_after_steps, monkeypatch):
    x, y = np.load("small.npz").values()
    np.savez("small.npz", x=np.tile(x[:100], (2, 1)), y=np.tile(y[:100], 2))
    signal_after_steps(2)
    with monkeypatch.context() as patch:
        patch.setattr(preparation, "DATA_VERSION", 1)  # which splits duplicates differently
        assert run_command(COMMAND).exit_code == 143
    signal_after_steps(2)
    result = run_command(f"{COMMAND} --resume")
    assert result.exit_code == 143
    assert result.stderr.count("train: 180 examples") == 1


def test_train_and_cut_resume(signal_after_steps):
    # The factory draws from the global generator, whose state `cut` and `export` must restore.
    factory = "def sample_inputs():\n    return torch.randn(200, 8)\n"
    Path("inputs.py").write_text(f"import torch\n{factory}")
    train = COMMAND.replace("compress", "train").replace("small.npz", "inputs.py:sample_inputs")
    for command in (train, "cut run"):
        signal_after_steps(3)
        assert run_command(command).exit_code == 143
        assert run_command(f"{command} --resume").exit_code == 0
    assert run_for_report("export run")["goal"]["met"]


def test_resume_does_not_replace_user_file():
    Path("run").mkdir()
    Path("run/model.onnx").write_text("earlier")
    assert "--overwrite" in run_expecting_input_error(f"{COMMAND} --resume")


def test_overwrite_preserves_user_files():
    names = ["gatecut-checkpoints/notes.txt", ".partial-1/notes.txt", "model-2x.onnx"]
    for path in (Path("run", name) for name in (*names, "config.toml")):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("user")
    assert "config.toml exists" in run_expecting_input_error(COMMAND)
    run_for_report(f"{COMMAND} --overwrite")
    assert {Path("run", name).read_text() for name in (*names, "config.toml.backup-1")} == {"user"}


@pytest.mark.parametrize(
    "command",
    [
        f"{COMMAND} --resume",
        "train net.py:mlp --data small.npz",
        "cut run",
        "export run",
        "export run -o other",
        "export net.py:mlp --input-shape 1,8",
        "latency net.py:mlp --input-shape 1,8 -o run/latency.json",
        "bench run/model.onnx",
    ],
)
def test_every_command_needs_the_lock(command):
    with lock_directory(Path("run")):
        Path("run/state.safetensors").touch()
        Path("run/gatecut-manifest.json").touch()
        assert "another run is using" in run_expecting_input_error(command)


def test_seed_beyond_64_bits_is_refused():
    assert "--seed must fit in 64 bits" in run_expecting_input_error(f"{COMMAND} --seed {2**64}")


@pytest.mark.parametrize("command", ["train", "compress"])
def test_overwrite_does_not_remove_the_input_model(command):
    options = "--data small.npz --macs 0.5 --epochs 1"
    run_for_report(f"train net.py:mlp {options}")
    run_for_report("cut run")
    message = run_expecting_input_error(f"{command} run/model.pt2 {options} --overwrite")
    assert "model.pt2 is an input of this run" in message

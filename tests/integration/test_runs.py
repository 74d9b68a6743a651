"""Whole runs, through the command line and the Python API."""

import copy
import json
import os
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import compressor
import exporters
from compressor.transforms import pruning
from tests.support import blocks, patterns
from tests.support.project import run_command, run_expecting_input_error

DEMO = Path(__file__).parents[2] / "models" / "demo"
NETWORK = f"{DEMO}/network.py:build --weights {DEMO}/weights.safetensors"
pytestmark = pytest.mark.usefixtures("project")


def test_reported_accuracy_matches_the_exported_demo_network():
    data = f"--data {DEMO}/network.py:train --test {DEMO}/network.py:test"
    report = json.loads(
        run_command(f"compress {NETWORK} {data} --macs 0.5 --epochs 1 --json").stdout
    )
    assert 0.485 <= report["goal"]["reached"] <= 0.5

    sample = np.load(DEMO / "sample.npz")
    images = sample["test_x"][:, None].astype(np.float32) / 255
    (logits,) = onnxruntime.InferenceSession("run/model.onnx").run(None, {"input": images})
    accuracy = 100 * (logits.argmax(1) == sample["test_y"]).mean()
    assert report["scores"]["test"]["value"] == pytest.approx(accuracy)
    assert accuracy > 91


def test_stages_and_bench_run_from_another_directory(tmp_path, monkeypatch):
    command = "train net.py:mlp --data small.npz --params 0.5 --no-gate-inputs --epochs 2"
    assert run_command(command).exit_code == 0
    monkeypatch.chdir("run")
    assert "not cut yet" in run_command("export .").stderr
    assert run_command("cut .").exit_code == 0
    report = json.loads(run_command("export . --json").stdout)
    assert 0.485 <= report["model"]["params"] / report["dense"]["params"] <= 0.5
    reloaded = torch.export.load("model.pt2").module()
    assert sum(p.numel() for p in reloaded.parameters()) == report["model"]["params"]
    assert str(tmp_path).encode() not in Path("dense.onnx").read_bytes()

    data = np.load("../small.npz")
    is_correct = reloaded(torch.tensor(data["x"]).float()).argmax(1).numpy() == data["y"]
    results = json.loads(
        run_command("bench dense.onnx model.onnx --data ../small.npz --json").stdout
    )
    assert results[1]["value"] == pytest.approx(100 * is_correct.mean())


def test_later_stages_refuse_changed_files_and_data():
    data_name = os.fsdecode(b"caf\xe9\x7f.npz")
    shutil.copy("small.npz", data_name)
    command = f"train net.py:mlp --data {data_name} --macs 0.5 --epochs 1"
    assert run_command(command).exit_code == 0
    assert run_command("train --resume").exit_code == 0  # reads the name from config.toml

    def assert_refused_after_change(command, path, contents, expected_message):
        original = Path(path).read_bytes()
        Path(path).write_bytes(contents)
        assert expected_message in run_expecting_input_error(command)
        Path(path).write_bytes(original)

    other_data = Path("large.npz").read_bytes()
    assert_refused_after_change("cut run", "run/decisions.json", b"{}", "decisions.json has")
    for command in ("cut run", "export run"):
        assert_refused_after_change(command, "run/dense.onnx", b"", "dense.onnx has changed")
        assert_refused_after_change(command, data_name, other_data, "train data has changed")
        assert run_command(command).exit_code == 0
    assert_refused_after_change("compress --resume", "run/model.onnx", b"", "model.onnx has")
    assert "model.onnx exists" in run_expecting_input_error("export run")


def test_inspect_and_export_need_only_a_shape():
    summary = json.loads(run_command("inspect net.py:mlp --input-shape 1,8 --json").stdout)
    assert [(f["kind"], f["units"]) for f in summary["families"]] == [("neurons", 64)]
    assert "output of the model" in run_command("inspect net.py:mlp --data small.npz").stdout
    assert run_command("export net.py:mlp --input-shape 1,8 -o plain").exit_code == 0
    assert "Speed-up" in run_command("bench plain/model.onnx").stdout


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("net.py:mlp --data small.npz --speedup 1000", "the narrowest model measures"),
        ("net.py:mlp --data small.npz --macs 0.001", "0.0156 is reachable"),
        ("net.py:frozen --data small.npz --allow-chance --macs 0.5", "nothing can be cut"),
        ("net.py:mlp --data gone.npz --macs 0.5", "no such file: gone.npz"),
        ("net.py:nope --data small.npz --macs 0.5", "defines no nope"),
        ("net.py:mlp --data narrow.npz --macs 0.5", "shape input [5]"),
        ("net.py:mlp --data small.npz --test narrow.npz --macs 0.5", "[5] in the test data"),
        (
            "net.py:mlp --weights other.safetensors --data small.npz --macs 0.5",
            "[9, 8], not [64, 8]",
        ),
        ("net.py:mlp --data labels.npz --macs 0.5", "label 3 is out of range"),
        ("net.py:branching --data small.npz --macs 0.5", "cannot capture"),
        ("net.py:mlp --data nan.npz --val small.npz --macs 0.5", "holds NaN"),
        ("net.py:mlp --data small.npz --macs 0.5 --keep fc", "matches no layer"),
        ("net.py:mlp --data small.npz --macs 0.5 --speedup 2", "only one of"),
    ],
)
def test_bad_input_names_its_cause_and_changes_no_file(command, cause):
    x, y = np.load("small.npz").values()
    np.savez("narrow.npz", x=x[:, :5], y=y)
    np.savez("labels.npz", x=x, y=np.where(np.arange(200) == 150, 3, y))
    np.savez("nan.npz", x=np.where(np.arange(200)[:, None] == 150, np.nan, x), y=y)
    save_file(nn.Sequential(nn.Linear(8, 9)).state_dict(), "other.safetensors")
    Path("run").mkdir()
    Path("run/model.onnx").write_text("earlier")
    result = run_command(f"compress {command} --epochs 3 --overwrite")
    assert result.exit_code == 2
    assert cause in result.stderr.splitlines()[-1]
    assert {path.name: path.read_text() for path in Path("run").iterdir()} == {
        "model.onnx": "earlier"
    }


def test_incorrect_cut_fails_and_writes_no_model(monkeypatch):
    cut_network = pruning.cut_network
    monkeypatch.setattr(
        pruning, "cut_network", lambda analysis, z: cut_network(analysis, z.roll(1))
    )
    result = run_command("compress net.py:mlp --data small.npz --macs 0.5 --epochs 1")
    assert result.exit_code == 1
    assert "gated = cut failed" in result.stderr
    assert not Path("run/model.onnx").exists()


def test_seeded_run_is_deterministic_and_does_not_modify_the_model():
    model, _ = blocks.assemble_model(["batch norm", "no rule"])
    before = copy.deepcopy(model.state_dict())
    loader = DataLoader(TensorDataset(torch.randn(100, 3, 4, 4)), 10, shuffle=True)
    first, second = (compressor.compress(model, loader, macs=0.5, epochs=6, out=o) for o in "ab")
    assert first.path.read_bytes() == second.path.read_bytes()
    assert first.report["scores"]["val"]["metric"] == "top-1 agreement"
    assert first.report["frozen"]["2.a"] == "no rule for aten.sort.default"
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert model.training
    assert exporters.export(first.model, torch.randn(1, 3, 4, 4), "again.onnx") < 1e-4


def test_sentences_of_many_lengths_with_keyword_inputs():
    def create_sentence(i):
        ids = torch.randint(1000, (4 + i % 3,))
        return {"attention_mask": torch.ones_like(ids), "input_ids": ids.tolist(), "label": i % 3}

    data = [create_sentence(i) for i in range(60)]
    result = compressor.compress(
        patterns.EncoderClassifier(32), data, test=data, macs=0.5, allow_chance=True, epochs=4
    )
    assert result.report["timed_at"] == {"input_ids": [1, 64], "attention_mask": [1, 64]}
    assert result.report["scores"]["test"]["examples"] == 60
    assert result.report["goal"]["met"]

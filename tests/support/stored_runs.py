"""Copy and edit the compatibility fixtures."""

import json
import shutil
from contextlib import contextmanager
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file

FIXTURES_DIRECTORY = Path(__file__).parents[1] / "compatibility" / "fixtures"
RECORDED_DIRECTORY = "/tmp/project"
STATE_PATH = Path("run/state.safetensors")
CHECKPOINT_PATH = Path("run/gatecut-checkpoints/latest.pt")


def copy_fixture(name):
    """Copy a fixture to `run/` and its project to the working directory; return expected.json."""
    shutil.copytree(FIXTURES_DIRECTORY / "project", ".", dirs_exist_ok=True)
    shutil.copytree(FIXTURES_DIRECTORY / name, ".", dirs_exist_ok=True)
    for path in Path("run").rglob("config.toml"):
        path.write_text(_relocate_paths(path.read_text()))
    if STATE_PATH.exists():
        with edit_state_file() as (header, _):
            _relocate_sources(header["record"])
    if CHECKPOINT_PATH.exists():
        with edit_checkpoint() as contents:
            _relocate_sources(contents["record"])
    expected_path = Path("expected.json")
    return json.loads(expected_path.read_text()) if expected_path.exists() else None


@contextmanager
def edit_state_file(path=STATE_PATH):
    """Yield the header and the tensors, and write them back without updating the checksum."""
    with safe_open(path, "pt") as file:
        metadata = file.metadata()
        tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    header = json.loads(metadata["gatecut"])
    yield header, tensors
    save_file(tensors, path, metadata | {"gatecut": json.dumps(header)})


@contextmanager
def edit_checkpoint():
    """Yield the checkpoint's stored contents, and write them back."""
    stored = torch.load(CHECKPOINT_PATH, weights_only=True)
    yield stored["contents"]
    torch.save(stored, CHECKPOINT_PATH)


def _relocate_paths(text):
    return text.replace(RECORDED_DIRECTORY, Path.cwd().as_posix())


def _relocate_sources(record):
    record["data"] = {split: _relocate_paths(source) for split, source in record["data"].items()}

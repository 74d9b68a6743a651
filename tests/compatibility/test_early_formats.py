"""Files of formats 1 and 2 that predate release 79076be open and finish."""

import json
from pathlib import Path

import pytest
import torch
from torch import nn

import compressor
import exporters
from compressor.storage.state_file import load_state
from compressor.transforms.cut import cut_network
from tests.support.project import run_for_report
from tests.support.stored_runs import copy_fixture, edit_state_file

pytestmark = pytest.mark.usefixtures("project")
FORMAT_1_PARAMETER_COUNT = 31 * 12 + 3


def resume_recorded_run(macs=0.5, **options):
    """Build the fixtures' model and data without random numbers, which torch may change."""
    x = (torch.arange(800) * 37 % 101 - 50).reshape(200, 4) / 32
    model = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 3))
    for weight in model.parameters():
        weight.data = (torch.arange(weight.numel()) * 7 % 11 - 5).reshape(weight.shape) / 8
    return compressor.compress(model, x, macs=macs, epochs=20, resume=True, **options)


def test_format_1_restores_gates_and_finishes():
    copy_fixture("format_1_awaiting_cut")
    with edit_state_file() as (header, _):
        header["record"]["data"] = {"train": "small.npz"}
    state = load_state(Path("run"))
    pruned = cut_network(state.learned_gates.analysis, state.learned_gates.is_open.float())
    assert sum(weight.numel() for weight in pruned.parameters()) == FORMAT_1_PARAMETER_COUNT

    exporters.export(state.teacher, state.teacher.example, "run/dense.onnx")
    run_for_report("cut run")
    assert run_for_report("export run")["model"]["params"] == FORMAT_1_PARAMETER_COUNT


def test_finished_run_is_loaded_without_training():
    copy_fixture("early_finished")
    placeholder = bytes(json.loads(Path("run/report.json").read_text())["model"]["bytes"])
    Path("run/model.onnx").write_bytes(placeholder)  # the fixture omits the file
    result = resume_recorded_run()
    assert sum(p.numel() for p in result.model.parameters()) == result.report["model"]["params"]
    assert Path("run/model.onnx").read_bytes() == placeholder


@pytest.mark.parametrize(
    ("name", "macs"), [("early_checkpoint_recovery", 0.5), ("early_checkpoint_round_7", 0.2)]
)
def test_checkpoint_resumes_from_its_progress(name, macs):
    copy_fixture(name)
    fractions = []
    result = resume_recorded_run(macs, progress=lambda _, fraction: fractions.append(fraction))
    assert min(filter(None, fractions)) > 0.25
    assert result.report["goal"]["met"]

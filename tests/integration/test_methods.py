"""Every method and recovery loss, in complete runs."""

from pathlib import Path

import onnx
import pytest
import torch

import compressor
from tests.support import blocks
from tests.support.project import run_for_report

pytestmark = pytest.mark.usefixtures("project")
COMMAND = "compress net.py:mlp --data large.npz --test small.npz --epochs 3"


@pytest.mark.parametrize(
    "options",
    [
        "--method l0 --sampling local --test-gate median --distill mse",
        "--method decore --distill logits",
        "--method decore --no-baseline --distill none",
        "--method vid --pair 0:2",
        "--teacher net.py:wide",
    ],
)
def test_quarter_of_macs_preserves_accuracy(options):
    report = run_for_report(f"{COMMAND} --macs 0.25 {options}")
    assert report["goal"]["reached"] <= 0.25
    assert report["scores"]["test"]["value"] > 93
    operators = [node.op_type for node in onnx.load("run/model.onnx").graph.node]
    assert operators == ["Gemm", "Relu", "Gemm"]  # No gate or regression is exported.


@pytest.mark.parametrize("method", ["decore", "vid"])
def test_unlabeled_run_on_convolutions_and_attention(method):
    model, _ = blocks.assemble_model(["batch norm"], ["cross attention"])
    x = torch.randn(300, 3, 4, 4)
    report = compressor.compress(model, x, params=0.5, epochs=4, method=method).report
    assert report["goal"]["met"]
    assert any(entry.get("gates") for entry in report["rounds"])


def test_layer_penalty_overrides_global_penalty():
    weak, strong = (
        run_for_report(f"{COMMAND} --penalty 1e-7 {extra_options} --overwrite")["model"]["macs"]
        for extra_options in ("", "--layer-penalty 0=0.01")
    )
    assert strong < weak / 2


def test_training_from_scratch_removes_uninformative_inputs():
    report = run_for_report(
        "compress net.py:untrained --data large.npz --test small.npz --epochs 12 "
        "--from-scratch --params 0.12"
    )
    assert report["model"]["layers"]["0"][1] < 8
    assert report["scores"]["test"]["value"] > 90


def test_unstructured_run_shrinks_file_and_claims_no_speedup():
    report = run_for_report(f"{COMMAND.replace('mlp', 'wide')} --unstructured --params 0.2")
    assert report["goal"]["met"]
    assert Path("run/model.onnx").stat().st_size < Path("run/dense.onnx").stat().st_size / 3
    assert "no speed" in report["notes"][-1]
    assert report["scores"]["test"]["value"] > 90

"""Runs without a goal, and with `--max-drop` alone."""

from pathlib import Path

import onnx
import pytest

from compressor.core.settings import Settings
from compressor.training.trainer import Trainer
from exporters.latency import Latency
from exporters.runtime import Session
from tests.support.project import run_for_report

pytestmark = pytest.mark.usefixtures("project", "latency_by_file_size")
COMPRESS = "compress net.py:wide --data large.npz --epochs 2"


@pytest.fixture
def latency_by_file_size(monkeypatch):
    """Replace each timing by the ratio of the file sizes, which cuts and INT8 both reduce."""
    session_init = Session.__init__

    def record_size(self, model, *arguments, **options):
        session_init(self, model, *arguments, **options)
        self.size = model.stat().st_size if isinstance(model, Path) else len(model)

    def compare_sizes(runs, *_):
        ratios = [runs[0][0].size / session.size for session, _ in runs]
        return [Latency(1 / x, (1 / x, 1 / x), 1 / x, x, (x, x)) for x in ratios]

    monkeypatch.setattr(Session, "__init__", record_size)
    for module in (
        "exporters.int8",
        "compressor.search.candidate_evaluation",
        "compressor.reporting.statistics",
    ):
        monkeypatch.setattr(f"{module}.compare_latencies", compare_sizes)


def has_int8_weights(path):
    return any(w.data_type == onnx.TensorProto.INT8 for w in onnx.load(path).graph.initializer)


@pytest.mark.parametrize(
    ("options", "is_int8", "confidence"),
    [
        ({}, True, 0.75),
        ({"max_drop": 1}, True, 0.95),
        ({"int8": False}, False, 0.75),
        ({"provider": "cuda"}, False, 0.75),
        ({"speedup": 2, "max_drop": 1}, False, 0.95),
    ],
)
def test_defaults_follow_the_goal(options, is_int8, confidence):
    settings = Settings.from_options(options)
    assert (settings.deployment.int8, settings.goal.confidence) == (is_int8, confidence)


def test_default_run_delivers_the_fastest_candidate_that_passes():
    report = run_for_report(COMPRESS)
    uncut, *cuts = report["candidates"]
    best = max((x for x in cuts if x["passes"]), key=lambda x: x["speedup"])
    assert uncut["int8"] == "full"
    assert report["model"]["speedup"] > 1.5 * uncut["speedup"]
    assert report["scores"]["val"]["drop"] == pytest.approx(best["drop"])
    assert report["goal"]["reached"] == pytest.approx(best["drop_bound"])
    assert has_int8_weights("run/model.onnx") == (best["int8"] != "none")
    assert "dense, INT8" in Path("run/report.html").read_text("utf-8")


def test_uncut_int8_model_is_delivered_if_no_cut_passes(monkeypatch):
    def train_and_zero_weights(self, network, *arguments, **options):
        train(self, network, *arguments, **options)
        for weight in network.parameters():
            weight.data.zero_()

    train = Trainer.train
    monkeypatch.setattr(Trainer, "train", train_and_zero_weights)
    report = run_for_report(f"{COMPRESS} --no-factorise --max-drop 2")
    assert [x["passes"] for x in report["candidates"][:2]] == [True, False]
    assert report["model"]["params"] == report["dense"]["params"]
    assert has_int8_weights("run/model.onnx")
    assert not has_int8_weights("run/model-float32.onnx")
    assert any("not cut" in note for note in report["notes"])


def test_model_without_prunable_units_is_still_evaluated():
    command = "compress net.py:frozen --data large.npz --epochs 1 --allow-chance"
    report = run_for_report(command, status=3)
    assert len(report["candidates"]) == 1
    assert report["scores"]["val"]["drop"] == 0
    assert "no model within it is faster" in report["goal"]["obstacle"]

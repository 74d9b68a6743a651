"""INT8, several sizes, other machines and providers, and large files."""

import json
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from torch import nn

from compressor import compress
from compressor.cost.profiler import LatencyProfiler
from exporters import int8
from tests.support.fake_timers import create_fake_timer
from tests.support.project import run_expecting_input_error, run_for_report

pytestmark = pytest.mark.usefixtures("project")
COMPRESS_WIDE = "compress net.py:wide --data large.npz --test small.npz --epochs 1"


@pytest.fixture
def exact_profiler(monkeypatch):
    monkeypatch.setattr(LatencyProfiler, "measure_speedup", lambda self, network, cost: 1 / cost)
    monkeypatch.setattr(LatencyProfiler, "get_layer_time_fraction", lambda self: 0.9)


@pytest.mark.usefixtures("exact_profiler")
@pytest.mark.parametrize(("measured", "status"), [(1.52, 0), (1.2, 3)])
def test_measured_speedup_decides_exit_status(measured, status, monkeypatch):
    monkeypatch.setattr(
        "compressor.reporting.statistics.compare_latencies", create_fake_timer(measured)
    )
    assert (
        run_for_report(f"{COMPRESS_WIDE} --batch 64 --speedup 1.5", status)["goal"]["reached"]
        == measured
    )


@pytest.mark.usefixtures("exact_profiler")
def test_several_sizes_from_one_run(monkeypatch):
    monkeypatch.setattr(
        "compressor.reporting.statistics.compare_latencies", create_fake_timer(1.2, 3.1)
    )
    report = run_for_report(f"{COMPRESS_WIDE} --batch 64 --speedup 1.5,3", status=3)
    assert (report["goal"]["asked"], report["goal"]["reached"]) == (1.5, 1.2)
    sizes = [Path(f"run/{name}.onnx").stat().st_size for name in ("dense", "model-1.5x", "model")]
    assert sizes[0] > 1.3 * sizes[1] > 2 * sizes[2]
    assert "model-1.5x.onnx" in Path("run/report.html").read_text("utf-8")


@pytest.mark.parametrize("gain", [2, 0.9])
def test_int8_is_kept_only_if_it_is_faster(gain, monkeypatch):
    monkeypatch.setattr(int8, "compare_latencies", create_fake_timer(gain))
    report = run_for_report(f"{COMPRESS_WIDE} --macs 0.5 --int8")
    stored = map(onnx.numpy_helper.to_array, onnx.load("run/model.onnx").graph.initializer)
    weights = [w for w in stored if w.dtype == np.int8 and w.ndim == 2]
    assert bool(weights) == bool(report["int8"]) == (gain > 1)
    assert Path("run/model-float32.onnx").exists() == (gain > 1)
    assert all(np.abs(w).max() <= 64 for w in weights)  # or they could saturate without VNNI
    assert np.prod(list(report["gain"].values())) == pytest.approx(report["model"]["speedup"])
    assert report["scores"]["test"]["drop"] < 3


@pytest.mark.usefixtures("exact_profiler")
def test_speed_goal_ignores_int8_gain(monkeypatch):
    monkeypatch.setattr(int8, "compare_latencies", create_fake_timer(2))
    monkeypatch.setattr(
        "compressor.reporting.statistics.compare_latencies", create_fake_timer(3, 1.2)
    )
    report = run_for_report(f"{COMPRESS_WIDE} --batch 64 --speedup 1.5 --int8", status=3)
    assert (report["model"]["speedup"], report["goal"]["reached"]) == (3, 1.2)


@pytest.mark.parametrize(("first_weight", "gain"), [(0.1, 1), (1e-40, 1.3)])
def test_exact_speedup_is_measured_only_if_graph_changed(first_weight, gain, monkeypatch):
    monkeypatch.setattr(
        "compressor.pipeline.capture.compare_latencies",
        lambda runs, *_: create_fake_timer(1.3)(runs, 0),
    )
    model = nn.Sequential(nn.Linear(8, 64), nn.ReLU(), nn.Linear(64, 3))
    model[0].weight.data[0, 0] = first_weight
    run = compress(model, "large.npz", macs=0.5, epochs=1, allow_chance=True, out="run")
    assert run.report["gain"]["exact"] == gain


def test_latency_table_gives_predicted_speedup(monkeypatch):
    table = run_for_report("latency net.py:wide --input-shape 1,8 --batch 64")
    table["ladder"] = [[0, 1000], [1, 1]]
    Path("latency.json").write_text(json.dumps(table))
    monkeypatch.delattr(LatencyProfiler, "measure_speedup")
    command = f"{COMPRESS_WIDE} --speedup 2 --latency-table latency.json"
    assert "recorded for inputs [[64, 8]], not [[1, 8]]" in run_expecting_input_error(command)
    goal = run_for_report(f"{command} --batch 64")["goal"]
    assert goal["is_predicted"]
    assert 2 <= goal["reached"] <= 2.3
    assert "gatecut bench" in Path("run/report.html").read_text("utf-8")


def test_missing_provider_and_cpu_fallback_are_refused():
    assert "no provider abacus" in run_expecting_input_error(f"{COMPRESS_WIDE} --provider abacus")
    if "AzureExecutionProvider" in onnxruntime.get_available_providers():  # it runs no layers
        assert "to the CPU" in run_expecting_input_error(f"{COMPRESS_WIDE} --provider azure")


def test_large_weights_use_external_data(monkeypatch):
    monkeypatch.setattr("exporters.files.MAX_INLINE_BYTES", 1000)
    report = run_for_report(f"{COMPRESS_WIDE} --macs 0.5")
    assert Path("run/model.onnx").stat().st_size < 2000 < report["model"]["bytes"]
    Path("run").rename("moved")
    results = run_for_report("bench moved/dense.onnx moved/model.onnx --data small.npz")
    assert results[1]["value"] == pytest.approx(report["scores"]["test"]["value"])

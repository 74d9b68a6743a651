"""The contract of `Transform`, for pruning and for each registered transform."""

import pytest
import torch
from torch import nn

import exporters
from compressor import compress
from compressor.analysis.units import Analysis
from compressor.cost.counts import count_macs
from compressor.transforms.base import FileContext, OptionalTransform
from compressor.transforms.pruning import GateValues, Pruning
from compressor.transforms.registry import FILE_TRANSFORMS, NETWORK_TRANSFORMS
from exporters.errors import CheckFailed
from exporters.runtime import Session
from exporters.target import Target
from tests.support.fake_timers import create_fake_timer
from tests.support.transform_contexts import create_network_context


def get_name(transform):
    return transform.name


@pytest.fixture
def model():
    layers = nn.Conv2d(3, 24, 3), nn.ReLU(), nn.Conv2d(24, 32, 3), nn.ReLU()
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 4))


@pytest.fixture
def x():
    return torch.randn(16, 3, 1, 1).expand(-1, -1, 32, 32) + 0.01 * torch.randn(16, 3, 32, 32)


@pytest.mark.parametrize("transform", [Pruning(), *NETWORK_TRANSFORMS], ids=get_name)
def test_network_transform_is_cheaper_and_verified(transform, model, x):
    context = create_network_context(model, x, kept_fraction=0.2)
    network, inputs = context.analysis.network, {"input": x[:3]}
    if isinstance(transform, Pruning):
        choice = GateValues(context.analysis, torch.arange(context.analysis.unit_count) % 3 / 2)
    else:
        choice = transform.choose(network, context)
    result = transform.apply(network, choice)

    assert count_macs(Analysis(result)).total < context.cost.total
    assert transform.verify(network, choice, result, inputs) < 1e-4
    torch.testing.assert_close(network(x), model(x))
    result = result.copy()
    result.get_tensors()["6.bias"].data += 0.01
    with pytest.raises(CheckFailed):
        transform.verify(network, choice, result, inputs)


@pytest.mark.parametrize("transform", FILE_TRANSFORMS, ids=get_name)
@pytest.mark.parametrize("is_accurate", [True, False])
def test_file_transform_keeps_interface(transform, is_accurate, model, x, tmp_path, monkeypatch):
    monkeypatch.setattr("exporters.int8.compare_latencies", create_fake_timer(2))
    exporters.export(model, x, path := tmp_path / "model.onnx", metadata={"key": "value"})
    content, inputs = path.read_bytes(), {"input": x}
    context = FileContext(
        workspace=tmp_path,
        calibration_inputs=[inputs],
        timing_inputs=inputs,
        target=Target(),
        is_accurate=lambda _: is_accurate,
    )
    result = transform.run(path, context, inputs)

    assert path.read_bytes() == content
    assert bool(result) == is_accurate
    if result:
        session = Session(result.model)
        assert session.runtime.get_modelmeta().custom_metadata_map["key"] == "value"
        torch.testing.assert_close(session(inputs)["output"], model(x), atol=0.02, rtol=0)


def test_registered_transform_runs_and_is_reported(model, x, tmp_path, monkeypatch):
    class Copy(OptionalTransform):
        name = "copy"

        def is_enabled(self, settings):
            return True

        def choose(self, model, context):
            return context.budget / context.cost.total

        def apply(self, model, choice):
            return model.copy()

        def verify(self, model, choice, result, inputs):
            return 0.0

        def describe(self, choice, error):
            return {"fraction": choice}

    monkeypatch.setattr("compressor.search.context.NETWORK_TRANSFORMS", [Copy()])
    entry = compress(model, x, macs=0.5, epochs=1, out=tmp_path).report["rounds"][0]
    assert (entry["transform"], entry["fraction"]) == ("copy", pytest.approx(0.5))

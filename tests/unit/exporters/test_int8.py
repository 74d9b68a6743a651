"""INT8 variants, and the rewrites around onnxruntime's quantizer."""

import onnx
import pytest
import torch
from torch import nn

import exporters
from exporters.int8 import QuantizationVariant, Quantizer
from exporters.runtime import Session
from exporters.target import Target
from tests.support.fake_timers import create_fake_timer


def create_quantizer(model, x, directory):
    exporters.export(model, x, directory / "model.onnx")
    return Quantizer(directory / "model.onnx", [{"input": x}], directory)


@pytest.mark.parametrize(("pads_channels", "channel_count"), [(True, 4), (False, 3)])
def test_image_channels_are_padded_on_request(pads_channels, channel_count, tmp_path):
    model, x = nn.Sequential(nn.Conv2d(3, 8, 3), nn.Conv2d(8, 8, 1)), torch.rand(4, 3, 9, 9)
    path = create_quantizer(model, x, tmp_path).get_file(QuantizationVariant(True, pads_channels))
    shapes = [list(w.dims) for w in onnx.load(path).graph.initializer if len(w.dims) == 4]
    assert sorted(shapes) == [[8, channel_count, 3, 3], [8, 8, 1, 1]]
    torch.testing.assert_close(Session(path)({"input": x})["output"], model(x), atol=0.02, rtol=0)


def test_embedding_table_is_quantized_per_row(tmp_path):
    model, x = nn.Sequential(nn.Embedding(2048, 32)), torch.arange(2048).reshape(4, -1)
    model[0].weight.data *= torch.logspace(-3, 3, 2048)[:, None]
    quantizer = create_quantizer(model, x, tmp_path)
    path = quantizer.get_file(QuantizationVariant(is_static=False))
    assert path.stat().st_size < 0.3 * quantizer.source.stat().st_size
    errors = (Session(path)({"input": x})["output"] - model(x)).abs().amax(-1)
    assert (errors <= model(x).abs().amax(-1) / 250).all()


def test_sensitive_layer_stays_in_float32(tmp_path, monkeypatch):
    monkeypatch.setattr("exporters.int8.compare_latencies", create_fake_timer(2))
    layers = nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 4)
    model = nn.Sequential(*layers)
    x = torch.randn(64, 8) * torch.tensor([1e4] + [1] * 7)  # one feature dominates the range
    model[0].weight.data[:, 0] = 0

    def is_accurate(path):
        return (Session(path)({"input": x})["output"] - model(x)).abs().max() < 0.02

    quantizer = create_quantizer(model, x, tmp_path)
    variant = quantizer.find_best_variant({"input": x}, Target(), is_accurate)
    first_layer = next(name for name, kind in quantizer.operators.items() if kind == "Gemm")
    assert quantizer.list_float_layers(variant) == [first_layer]

"""Rounding whose errors cancel within each filter."""

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from torch import nn

import exporters
from exporters.int8 import QuantizationVariant, Quantizer
from exporters.rounding import round_with_zero_sum
from exporters.runtime import Session


@given(arrays(np.float64, (3, 9), elements=st.floats(-64, 64)))
def test_codes_are_adjacent_integers_whose_errors_cancel(values):
    codes = round_with_zero_sum(values)
    assert ((codes == np.floor(values)) | (codes == np.ceil(values))).all()
    assert (np.abs((codes - values).sum(-1)) <= 0.5 + 1e-9).all()


def test_error_on_smooth_images_is_lower_than_with_nearest_rounding(tmp_path, monkeypatch):
    model, x = nn.Sequential(nn.Conv2d(8, 16, 5)), torch.rand(16, 8, 1, 1).repeat(1, 1, 5, 5)
    model[0].weight.data[:, 0, 0, 0] = 1  # an outlier makes the weights' grid coarse
    exporters.export(model, x, path := tmp_path / "model.onnx")

    def measure_error():
        quantized = Quantizer(path, [{"input": x}], tmp_path).get_file(
            QuantizationVariant(is_static=True)
        )
        return (Session(quantized)({"input": x})["output"] - model(x)).square().mean().sqrt()

    balanced_error = measure_error()
    monkeypatch.setattr("exporters.int8.balance_rounding_errors", lambda *_: None)
    assert balanced_error < 0.6 * measure_error()

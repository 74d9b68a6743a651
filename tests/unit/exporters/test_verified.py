import onnx
import pytest
import torch
from torch import nn

import exporters
from exporters import verified
from exporters.capture import capture_model
from exporters.convert import convert_to_onnx
from exporters.errors import CheckFailed, InputError
from exporters.runtime import Session
from tests.support.functional_module import FunctionalModule


class TwoInputLinear(nn.Linear):
    def forward(self, left, right):
        y = super().forward(left + right)
        return {"sum": y, "parts": (y.relu(), None, y.tanh())}


def test_export_names_inputs_and_outputs_and_flushes_denormals(tmp_path):
    model = TwoInputLinear(4, 3)
    model.weight.data[0, 0] = 1e-41
    exporters.export(model, (torch.randn(1, 4), torch.randn(1, 4)), tmp_path / "m.onnx")
    inputs = {"left": torch.randn(5, 4), "right": torch.randn(5, 4)}
    outputs = Session(tmp_path / "m.onnx")(inputs)
    assert list(outputs) == ["sum", "parts_0", "parts_1"]
    torch.testing.assert_close(outputs["sum"], model(**inputs)["sum"])
    assert __file__.encode() not in (tmp_path / "m.onnx").read_bytes()
    assert not onnx.load(tmp_path / "m.onnx").metadata_props
    weights = onnx.load(tmp_path / "m.onnx").graph.initializer
    assert sum((onnx.numpy_helper.to_array(w) == 0).sum() for w in weights) == 1


def test_file_that_fails_verification_is_not_written(tmp_path, monkeypatch):
    other = convert_to_onnx(capture_model(nn.Linear(4, 3), torch.randn(2, 4)))
    monkeypatch.setattr(verified, "simplify_model", lambda _: other)
    with pytest.raises(CheckFailed, match="model = ONNX"):
        exporters.export(nn.Linear(4, 3), torch.randn(2, 4), tmp_path / "m.onnx")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("opset", "ir_version"), [(18, 8), (20, 9)])
def test_ir_version_is_the_lowest_for_the_opset(tmp_path, opset, ir_version):
    exporters.export(nn.Linear(4, 3), torch.randn(2, 4), tmp_path / "m.onnx", opset=opset)
    onnx.checker.check_model(tmp_path / "m.onnx", full_check=True)
    assert onnx.load(tmp_path / "m.onnx").ir_version == ir_version


def test_nested_argument_has_one_onnx_input_for_each_tensor(tmp_path):
    model = FunctionalModule(lambda _, x: x["a"] - x["b"][0] * x["b"][1])
    a, b, c = torch.randn(3, 2, 4)
    exporters.export(model, {"a": a, "b": [b, c]}, tmp_path / "m.onnx")
    outputs = Session(tmp_path / "m.onnx")({"x.a": a, "x.b[0]": b, "x.b[1]": c})
    torch.testing.assert_close(outputs["output"], a - b * c)


def test_bare_squeeze_keeps_the_batch_axis(tmp_path):
    model = FunctionalModule(lambda _, x: x.mean((2, 3), keepdim=True).squeeze().softmax(1))
    exporters.export(model, torch.randn(2, 3, 4, 4), tmp_path / "m.onnx")
    x = torch.randn(2, 3, 4, 4)
    torch.testing.assert_close(Session(tmp_path / "m.onnx")({"x": x[:1]})["output"], model(x)[:1])


def test_output_length_may_depend_on_the_data(tmp_path):
    model = FunctionalModule(lambda _, x: x[x[:, 0] > 50])
    exporters.export(model, torch.randn(2, 4), tmp_path / "m.onnx")
    x = torch.arange(100.0).view(25, 4)
    torch.testing.assert_close(Session(tmp_path / "m.onnx")({"x": x})["output"], x[13:])


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda _, x: x + 1 if x.shape[0] == 1 else x * 2, "different code path at batch size 1"),
        (lambda _, x: x + x[1], r"any batch size, but fails on x \[1, 4\]"),
        (lambda _, x: torch.fft.fft(x), "is complex"),
        (lambda _, x: x.digamma(), "operator .*digamma"),
    ],
)
def test_input_error_names_its_cause(tmp_path, capfd, function, cause):
    with pytest.raises(InputError, match=cause):
        exporters.export(FunctionalModule(function), torch.rand(2, 4), tmp_path / "m.onnx")
    assert capfd.readouterr() == ("", "")

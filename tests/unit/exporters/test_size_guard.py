import math

import onnx
import onnxruntime
import pytest
import torch
from torch import nn

import exporters
from exporters.runtime import Session
from tests.support.functional_module import FunctionalModule

# Each predicate is true at the example's shape, [2, 12].
PREDICATES = {
    "upper bound": lambda batch, length: length <= 14,
    "lower bound": lambda batch, length: length > 7,
    "excluded value": lambda batch, length: length != 5,
    "unrecorded length 1": lambda batch, length: length != 1,
    "divisibility": lambda batch, length: length % 3 == 0,
    "float arithmetic": lambda batch, length: math.ceil(length / 4) < 5,
    "batch bound": lambda batch, length: batch < 4,
    "product": lambda batch, length: batch * length < 50,
}


def create_branching_model(predicate):
    return FunctionalModule(lambda _, x: x * 2 if predicate(*x.shape) else x + 1)


@pytest.mark.parametrize("predicate", PREDICATES.values(), ids=PREDICATES)
def test_file_runs_exactly_where_the_captured_branch_is_taken(tmp_path, predicate):
    exporters.export(create_branching_model(predicate), torch.randn(2, 12), tmp_path / "m.onnx")
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx", options)
    for shape in [(batch, length) for batch in (1, 3, 4) for length in range(1, 20)]:
        x = torch.randn(shape).numpy()
        if predicate(*shape):
            assert (session.run(None, {"x": x})[0] == 2 * x).all()
        else:
            with pytest.raises(Exception, match="input shapes must satisfy"):
                session.run(None, {"x": x})


def test_unbounded_model_has_no_guard(tmp_path):
    exporters.export(nn.ReLU(), torch.randn(2, 12), tmp_path / "m.onnx")
    assert [node.op_type for node in onnx.load(tmp_path / "m.onnx").graph.node] == ["Relu"]


def test_session_splits_a_batch_that_exceeds_the_bound(tmp_path):
    model = create_branching_model(PREDICATES["batch bound"])
    exporters.export(model, torch.randn(2, 12), tmp_path / "m.onnx")
    x = torch.randn(8, 12)
    torch.testing.assert_close(Session(tmp_path / "m.onnx")({"x": x})["output"], 2 * x)

import torch
from torch import nn

from exporters.resizing import list_shape_variations
from exporters.signature import ForwardSignature


def test_bind_flattens_in_parameter_order():
    x = torch.ones(2)
    inputs = ForwardSignature(["first", "second"], 2).bind({"second": [x, x], "first": {"a": x}})
    assert list(inputs) == ["first.a", "second[0]", "second[1]"]


def test_mapping_without_parameter_names_is_the_only_argument():
    signature = ForwardSignature(["batch", "scale"], 1)
    inputs = signature.bind({"user": torch.ones(2)})
    assert list(inputs) == list(signature.bind(inputs)) == ["batch.user"]


def test_bind_removes_subclasses_and_casts_floats():
    class Image(torch.Tensor):
        pass

    example = torch.ones(2).half().as_subclass(Image), torch.ones(2).long()
    inputs = ForwardSignature(["x", "ids"], 2).bind(example)
    assert [(type(x), x.dtype) for x in inputs.values()] == [
        (torch.Tensor, torch.float32),
        (torch.Tensor, torch.int64),
    ]


def test_signature_is_read_through_nested_wrappers():
    model = torch.compile(nn.DataParallel(nn.Bilinear(2, 2, 2)), backend="eager")
    assert ForwardSignature.from_module(model) == ForwardSignature(["input1", "input2"], 2)


def test_shape_variations_satisfy_constraints():
    constraints = ("shape['x'][1] <= 10", "shape['x'][0] <= 2")
    variations = list_shape_variations({"x": torch.ones(2, 8)}, {"x": [0, 1]}, constraints)
    assert [inputs["x"].shape for inputs in variations] == [(1, 8), (2, 4)]

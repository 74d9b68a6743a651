import pytest
import torch
from torch import nn
from torch.nn.utils import prune

from exporters.capture import capture_model
from tests.support.functional_module import FunctionalModule


class PositionalOnlyWrapper(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, *args):
        return self.inner(*args)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "reparametrize",
    [
        nn.utils.weight_norm,
        nn.utils.spectral_norm,
        nn.utils.parametrizations.weight_norm,
        lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
    ],
)
def test_non_leaf_weights_are_captured(reparametrize):
    model, x = reparametrize(nn.Linear(4, 3)).eval(), torch.randn(2, 4)
    expected = model(x)
    torch.testing.assert_close(capture_model(model, x).run_graph({"input": x}), expected)


@pytest.mark.parametrize(
    "wrap",
    [nn.DataParallel, PositionalOnlyWrapper, lambda model: torch.compile(model, backend="eager")],
)
def test_wrapped_model_keeps_its_input_names(wrap):
    model, example = nn.Bilinear(3, 4, 2), (torch.randn(2, 3), torch.randn(2, 4))
    program = capture_model(wrap(model), example)
    assert list(program.example) == ["input1", "input2"]
    torch.testing.assert_close(program.run_graph(program.example), model(*example))


def test_distributed_wrapper_is_captured(tmp_path):
    model, x = nn.Linear(4, 3), torch.randn(2, 4)
    store = torch.distributed.FileStore(str(tmp_path / "store"), 1)
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        wrapped = nn.parallel.DistributedDataParallel(model)
    finally:
        torch.distributed.destroy_process_group()
    torch.testing.assert_close(capture_model(wrapped, x).run_graph({"input": x}), model(x))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_other_float_dtypes_are_captured_in_float32(dtype):
    model = FunctionalModule(
        lambda self, x: self.layer(x.to(dtype)) @ self.matrix,
        layer=nn.Linear(4, 3).to(dtype),
        matrix=torch.eye(3, dtype=dtype),
    )
    x = torch.randn(2, 4).to(dtype)
    program = capture_model(model, x)
    expected = x.float() @ model.layer.weight.float().T + model.layer.bias.float()
    torch.testing.assert_close(program.run_graph(program.example), expected)
    assert model.layer.weight.dtype == dtype

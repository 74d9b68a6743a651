"""A training step reads no tensor on the host, and its CUDA graph equals its eager execution."""

from contextlib import contextmanager

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from compressor.core.settings import Settings
from compressor.cost import counts
from compressor.gates.base import BudgetConstraint
from compressor.gates.methods import create_gates
from compressor.training import cuda_graphs
from compressor.training.trainer import SYNCHRONIZATION_INTERVAL
from exporters.errors import InputError
from tests.support.trainers import create_test_trainer

requires_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
METHODS = [None, "l0", "decore", "vid"]
WARMUP_STEPS = cuda_graphs.WARMUP_CALLS + 2


class MixedNetwork(nn.Module):
    """Has a residual branch, a batch norm and a layer norm, which gates treat differently."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, 8, 3, padding=1)
        self.branch = nn.Sequential(
            nn.Conv2d(8, 8, 1), nn.ReLU(), nn.Conv2d(8, 8, 1), nn.BatchNorm2d(8)
        )
        self.head = nn.Sequential(nn.Linear(8, 16), nn.LayerNorm(16), nn.Linear(16, 3))

    def forward(self, x):
        x = self.stem(x)
        return self.head((x + self.branch(x)).relu().mean((2, 3)))


class HostReadCounter(TorchDispatchMode):
    """Counts operators whose result, or result shape, is a tensor's value on the host."""

    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        tags = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(func.tags)
        if func is torch.ops.aten.index.Tensor:
            tags = any(index is not None and index.dtype == torch.bool for index in args[1])
        self.count += bool(tags)
        return func(*args, **kwargs or {})


@contextmanager
def forbid_synchronization():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def train_network(method, device, step_count, steady_context=None, model=None, x=None):
    """Train; `steady_context` encloses the steps between the warm-up and the next flag read."""
    torch.manual_seed(0)
    x = torch.randn(128, 3, 4, 4) if x is None else x
    model, y = (model or MixedNetwork()).eval(), torch.arange(len(x)) % 3
    trainer, analysis = create_test_trainer(model, x, y, step_count, device)
    gates = None
    if method:
        cost = counts.count_macs(analysis)
        budget = BudgetConstraint(
            cost.evaluate_units, cost.total / 2, torch.zeros(analysis.unit_count)
        )
        gates = create_gates(analysis, budget, Settings.from_options({"method": method}))

    def switch_context(*_):
        if steady_context and trainer.step_count == WARMUP_STEPS:
            steady_context.__enter__()
        if steady_context and trainer.step_count == SYNCHRONIZATION_INTERVAL:
            steady_context.__exit__(None, None, None)

    trainer.report_progress = switch_context
    trainer.train(analysis.network, "Training", until=1, gates=gates)
    return [*analysis.network.get_tensors().values(), *([gates.logits] if gates else [])]


@pytest.mark.parametrize("method", METHODS)
def test_steps_read_no_tensor_on_host(method):
    with HostReadCounter() as control:
        float(torch.ones(()))
    counter = HostReadCounter()
    train_network(method, "cpu", SYNCHRONIZATION_INTERVAL, counter)
    assert (control.count, counter.count) == (1, 0)


def test_non_finite_batch_after_first_step_is_reported():
    x = torch.randn(128, 3, 4, 4)
    x[100] = torch.nan
    with pytest.raises(InputError, match="the data holds NaN"):
        train_network(None, "cpu", 4, x=x)


@requires_cuda
@pytest.mark.parametrize("method", METHODS)
def test_cuda_steps_do_not_synchronize(method):
    train_network(method, "cuda", SYNCHRONIZATION_INTERVAL, forbid_synchronization())


@requires_cuda
@pytest.mark.parametrize("method", METHODS)
def test_cuda_graph_equals_eager_execution(method, monkeypatch):
    replay, replayed = torch.cuda.CUDAGraph.replay, []
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda g: replayed.append(replay(g)))
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    actual = train_network(method, "cuda", 12)
    assert len(replayed) == 12 - cuda_graphs.WARMUP_CALLS
    monkeypatch.setattr(cuda_graphs, "MAX_GRAPH_COUNT", 0)
    torch.testing.assert_close(actual, train_network(method, "cuda", 12), atol=5e-3, rtol=0)


@requires_cuda
def test_synchronizing_function_runs_eagerly():
    select_positive = cuda_graphs.GraphedFunction(lambda x: x[x > 0])
    for _ in range(WARMUP_STEPS):
        x = torch.randn(16, device="cuda")
        assert torch.equal(select_positive(x), x[x > 0])


class RecurrentNetwork(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(4, 8, 2, batch_first=True, dropout=0.5), nn.Linear(8, 3)

    def forward(self, x):
        return self.head(self.lstm(x)[0][:, -1])


@requires_cuda
def test_recurrent_layer_trains_with_cudnn():
    tensors = train_network("l0", "cuda", 8, model=RecurrentNetwork(), x=torch.randn(128, 6, 4))
    assert all(x.isfinite().all() for x in tensors)

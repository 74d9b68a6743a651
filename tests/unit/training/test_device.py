"""Training on a simulated device, which computes on the CPU but rejects mixed-device operands."""

import sys

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import compressor
from compressor.pipeline import training_driver
from compressor.training import precision
from compressor.training.objective import Objective
from tests.support import patterns
from tests.support.blocks import assemble_model
from tests.support.project import run_expecting_input_error

pytestmark = pytest.mark.usefixtures("project")
aten, DEVICE = torch.ops.aten, torch.device("meta")
MIXED_DEVICE_OPERATORS = (aten.copy_.default, aten.index.Tensor, aten._index_put_impl_.default)


class DeviceTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, real):
        layout = {"strides": real.stride(), "dtype": real.dtype, "device": DEVICE}
        wrapper = torch.Tensor._make_wrapper_subclass(cls, real.shape, **layout)
        wrapper.real_values = real
        return wrapper

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        wrappers = {id(x.real_values): x for x in tensors if isinstance(x, DeviceTensor)}
        cpu_tensors = [
            x for x in tensors if not isinstance(x, DeviceTensor) and x.ndim and x.numel()
        ]
        assert not (wrappers and cpu_tensors) or func in (
            *MIXED_DEVICE_OPERATORS,
            aten.index_put.default,
        ), func
        stays_on_device = torch.device(kwargs.get("device") or DEVICE) == DEVICE
        kwargs |= {"device": "cpu"} if "device" in kwargs else {}
        args, kwargs = tree_map_only(DeviceTensor, lambda x: x.real_values, (args, kwargs))
        result = func(*args, **kwargs)
        if not stays_on_device:
            return result
        return tree_map_only(torch.Tensor, lambda x: wrappers.get(id(x), DeviceTensor(x)), result)


class SimulatedDeviceMode(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if (kwargs or {}).get("device") == DEVICE or DeviceTensor in types:
            return DeviceTensor.__torch_dispatch__(func, types, args, kwargs)
        return func(*args, **kwargs or {})


@pytest.fixture
def devices_used(monkeypatch):
    call, used = Objective.compute_training_loss, set()

    def wrap_in_device_mode(function):
        def run(*arguments):
            with SimulatedDeviceMode():
                return function(*arguments)

        return run

    def record_device(*arguments, **options):
        loss, updates = call(*arguments, **options)
        used.add(loss.device)
        return loss, updates

    monkeypatch.setattr(
        training_driver, "create_trainer", wrap_in_device_mode(training_driver.create_trainer)
    )
    monkeypatch.setattr(
        training_driver.TrainingDriver,
        "finish",
        wrap_in_device_mode(training_driver.TrainingDriver.finish),
    )
    monkeypatch.setattr(Objective, "compute_training_loss", record_device)
    monkeypatch.setattr("compressor.training.distributed._resolve_device", lambda _: "meta")
    adam = sys.modules[torch.optim.Adam.__module__]
    monkeypatch.setattr(adam, "_device_dtype_check_for_fused", lambda _: None)
    chosen = precision.Precision(device="meta")
    monkeypatch.setattr("compressor.pipeline.training_driver.choose_precision", lambda *_: chosen)
    return used


@pytest.mark.parametrize(
    "options",
    [
        {"macs": 0.3, "method": "decore"},
        {"max_drop": 20, "method": "vid"},
        {"params": 0.3, "unstructured": True, "weight_decay": 1e-4},
    ],
)
def test_training_tensors_share_device(options, devices_used):
    model, _ = assemble_model(["batch norm"], ["cross attention"])
    result = compressor.compress(model, torch.randn(200, 3, 4, 4), epochs=6, **options)
    assert devices_used == {DEVICE}
    assert any(x["kept"] < x["units"] for x in result.report["rounds"] if "kept" in x)


def test_captured_device_arguments_are_updated(devices_used):
    ids = torch.randint(1000, (200, 6))
    data = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "y": ids[:, 0] % 3}
    options = {"macs": 0.3, "epochs": 4, "allow_chance": True}
    assert compressor.compress(patterns.EncoderClassifier(32), data, **options).report["goal"][
        "met"
    ]
    assert devices_used == {DEVICE}


def test_unavailable_device_is_rejected(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert "no such device" in run_expecting_input_error(
        "compress net.py:mlp --data small.npz --device cuda"
    )

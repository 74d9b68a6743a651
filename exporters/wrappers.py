"""Copy the caller's model into a form that can be captured: on the CPU, in float32, unwrapped."""

import copy
import inspect
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch._dynamo import OptimizedModule
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from exporters.errors import InputError
from exporters.nesting import unflatten_arguments
from exporters.signature import ForwardSignature, extract_output_tensors, get_positional_name

MAX_COPIED_BYTES = 1e9
"""Above this size, the copy shares the parameters' memory with the caller's model."""
OTHER_FLOAT_DTYPES = (torch.float16, torch.bfloat16, torch.float64)


class PositionalWrapper(nn.Module):
    """A private copy of `model` that takes flat inputs by position and returns plain containers.

    Args:
        model: The caller's model, which is not modified.
        input_names: The flat input names, in the order of this module's arguments.
    """

    def __init__(self, model: nn.Module, input_names: list[str]) -> None:
        super().__init__()
        self.input_names = input_names
        self.needs_float32_cast = any(w.dtype in OTHER_FLOAT_DTYPES for w in model.parameters())
        self.model = _copy_unwrapped(model, self.needs_float32_cast).cpu()
        self.is_called_by_position = _is_called_by_position(self.model, input_names)
        self.eval()

    def forward(self, *inputs: Tensor) -> Any:
        arguments = unflatten_arguments(dict(zip(self.input_names, inputs, strict=True)))
        with _Float32Mode() if self.needs_float32_cast else nullcontext():
            if self.is_called_by_position:
                output = self.model(*arguments.values())
            else:
                output = self.model(**arguments)
        if (tensors := extract_output_tensors(output)) is None:
            raise InputError(
                f"the model returns no tensor: its output is a {type(output).__name__}"
            )
        return tensors


def copy_sharing_weights[Module: nn.Module](model: Module) -> Module:
    """Return a deep copy of `model` whose parameters share memory with the original's."""
    return copy.deepcopy(model, _alias_parameters(model))


def _alias_parameters(model: nn.Module) -> dict[int, Any]:
    """Return a `copy.deepcopy` memo that maps each parameter to a new one on the same memory."""
    return {id(w): nn.Parameter(w.data, w.requires_grad) for w in model.parameters()}


def _copy_unwrapped(model: nn.Module, casts_to_float32: bool) -> nn.Module:
    """Deep-copy `model`, replacing data-parallel and compiled wrappers at any depth."""
    is_large = sum(weight.nbytes for weight in model.parameters()) > MAX_COPIED_BYTES
    memo = _alias_parameters(model) if is_large else {}
    with _TensorCopyMode(casts_to_float32):
        for module in reversed(list(model.modules())):
            if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
                memo[id(module)] = _SingleDeviceWrapper(copy.deepcopy(module.module, memo))
            elif isinstance(module, OptimizedModule):
                memo[id(module)] = copy.deepcopy(module._orig_mod, memo)
        copied = copy.deepcopy(model, memo)
    return copied.float() if casts_to_float32 else copied


def _is_called_by_position(model: nn.Module, input_names: list[str]) -> bool:
    """Whether `forward` takes the inputs by position only, or receives them through `*args`."""
    names = list(unflatten_arguments(dict.fromkeys(input_names, torch.empty(0))))
    if any(name == get_positional_name(index) for index, name in enumerate(names)):
        return True
    parameters = inspect.signature(model.forward).parameters
    by_keyword = {name for name, p in parameters.items() if p.kind is not p.POSITIONAL_ONLY}
    is_prefix = names == ForwardSignature.from_module(model).names[: len(names)]
    return is_prefix and not by_keyword.issuperset(names)


class _SingleDeviceWrapper(nn.Module):
    """Replaces a data-parallel wrapper, and keeps its `module.` prefix in the layer names."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)


class _TensorCopyMode(TorchFunctionMode):
    """Lets `copy.deepcopy` copy non-leaf tensors, as `weight_norm` and pruning hooks store them.

    With `casts_to_float32` it also casts the tensor attributes that `Module.float` does not see.
    """

    def __init__(self, casts_to_float32: bool) -> None:
        super().__init__()
        self.casts_to_float32 = casts_to_float32

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is Tensor.__deepcopy__:
            tensor = args[0]
            if self.casts_to_float32 and tensor.dtype in OTHER_FLOAT_DTYPES:
                return tensor.detach().float()
            if not tensor.is_leaf:
                return tensor.detach().clone()
        return func(*args, **(kwargs or {}))


class _Float32Mode(TorchFunctionMode):
    """Redirects the explicit casts in a half or double precision model's `forward` to float32."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func in (Tensor.half, Tensor.bfloat16, Tensor.double):
            func = Tensor.float
        args, kwargs = tree_map_only(
            torch.dtype,
            lambda dtype: torch.float32 if dtype in OTHER_FLOAT_DTYPES else dtype,
            (args, kwargs or {}),
        )
        return func(*args, **kwargs)

"""Capture a user's model, with the axes dynamic on which the graph equals the model."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from exporters.constraints import find_violation, format_size, get_shapes
from exporters.errors import InputError, wrap_input_errors
from exporters.program import FixedBatchError, Program, run_eagerly, trace_model
from exporters.resizing import find_second_length, get_batch_size, resize_batch, resize_length
from exporters.signature import (
    Example,
    ForwardSignature,
    Inputs,
    ModelCallError,
    name_outputs,
)
from exporters.symbolic_shapes import get_min_traced_size
from exporters.tracing import describe_model_error
from exporters.wrappers import PositionalWrapper

CAPTURE_BATCH_SIZE = 2
"""torch.export specializes a size of 1."""
PROBED_BATCH_SIZES = (1, 4, 8, 16, 32, 64, 128, 256)
MAX_PROBED_ELEMENTS = 2_000_000


def capture_model(model: nn.Module, example: Example, *, dynamic_size: bool = False) -> Program:
    """Capture a float32 copy of `model` in eval mode, with a dynamic batch size.

    Args:
        model: The model, which is not modified.
        example: The arguments of `forward`, with tensors of shape `[batch, ...]`.
        dynamic_size: Make the spatial axes of inputs of rank 4 or more dynamic. They also are if
            every output has such a rank. Inputs of lower rank always get dynamic lengths.

    Raises:
        InputError: The model fails on `example`, fixes its batch size, or cannot be traced.
    """
    bound = {
        k: x.detach().cpu() for k, x in ForwardSignature.from_module(model).bind(example).items()
    }
    if unbatched_name := next(
        (name for name, x in bound.items() if not x.ndim or not len(x)), None
    ):
        raise InputError(
            f"input {unbatched_name} has shape {list(bound[unbatched_name].shape)}: no batch axis"
        )
    inputs = resize_batch(bound, CAPTURE_BATCH_SIZE)
    with wrap_input_errors("the model cannot be copied"):
        wrapper = PositionalWrapper(model, list(inputs))
    outputs = name_outputs(_run_example(wrapper, inputs, get_batch_size(bound)))
    if complex_names := [name for name, y in outputs.items() if y.is_complex()]:
        raise InputError(f"output {complex_names[0]} is complex; return torch.view_as_real of it")
    dynamic_size |= all(y.ndim >= 4 for y in outputs.values())

    known_constraints = getattr(model, "size_constraints", ())  # A captured graph has its own.
    batch_axes = {name: [0] for name in inputs}
    all_axes = {name: [0, *_list_length_axes(x, dynamic_size)] for name, x in inputs.items()}
    if all_axes != batch_axes:
        with suppress(Exception):  # A capture with static lengths may still succeed.
            if program := _verify_lengths(
                trace_model(wrapper, inputs, all_axes, known_constraints)
            ):
                return program
    return trace_model(wrapper, inputs, batch_axes, known_constraints)


def _run_example(model: nn.Module, inputs: Inputs, given_batch_size: int) -> Any:
    """Return the outputs. On failure, distinguish a fixed batch size from invalid inputs."""
    try:
        return run_eagerly(model, inputs)
    except InputError:
        raise
    except Exception as error:
        cause = describe_model_error(error)
        example_elements = sum(x[0].numel() for x in inputs.values())
        sizes = [n for n in PROBED_BATCH_SIZES if n * example_elements <= MAX_PROBED_ELEMENTS]
        for size in sorted({1, given_batch_size, *sizes} - {CAPTURE_BATCH_SIZE}):
            if _accepts_inputs(model, resize_batch(inputs, size)):
                raise FixedBatchError(
                    f"the model has a fixed batch size: it runs at batch size {size}, "
                    f"but not at {CAPTURE_BATCH_SIZE} ({cause})"
                ) from error
        shapes = ", ".join(f"{name} {list(x.shape[1:])} {x.dtype}" for name, x in inputs.items())
        raise ModelCallError(
            f"the model does not accept examples of shape {shapes} ({cause})"
        ) from error


def _accepts_inputs(model: nn.Module, inputs: Inputs) -> bool:
    try:
        run_eagerly(model, inputs)
    except Exception:
        return False
    return True


def _verify_lengths(program: Program) -> Program | None:
    """Return `program` if it equals its model at a second length, with any lower bounds it needs.

    Below the lower bounds that tracing assumed, a branch of the model leaves no guard. They
    become constraints if the graph differs from the model just below them, or at length 1.
    """
    lower_bounds = {
        format_size(name, axis): get_min_traced_size(program.exported, index, axis)
        for index, (name, axes) in enumerate(program.dynamic_axes.items())
        for axis in axes[1:]
    }
    if not lower_bounds:
        return program
    constraints = program.size_constraints
    resized = find_second_length(program.example, program.dynamic_axes, constraints)
    if resized is None or not program.is_exact_on(resized):
        return None
    for length in {1, *(bound - 1 for bound in lower_bounds.values())}:
        inputs = resize_length(program.example, program.dynamic_axes, length)
        with suppress(Exception):  # Where the model itself fails, there is no result to contradict.
            if not find_violation(constraints, get_shapes(inputs)) and not program.is_exact_on(
                inputs
            ):
                constraints += tuple(f"{size} >= {bound}" for size, bound in lower_bounds.items())
    return replace(program, size_constraints=constraints)


def _list_length_axes(x: Tensor, dynamic_size: bool) -> list[int]:
    if x.ndim > 3:
        return list(range(2, x.ndim)) if dynamic_size else []
    return list(range(1, x.ndim))

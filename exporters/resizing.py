"""Resize example inputs to other batch sizes and lengths."""

from collections.abc import Callable

import torch
from torch import Tensor

from exporters.constraints import SizeConstraints, find_violation, get_shapes
from exporters.signature import DynamicAxes, Inputs


def resize_axis(tensor: Tensor, axis: int, size: int) -> Tensor:
    """Crop or repeat `tensor` along `axis`. Reusing its values keeps token ids and masks valid."""
    return tensor.index_select(axis, torch.arange(size, device=tensor.device) % tensor.shape[axis])


def get_batch_size(inputs: Inputs) -> int:
    """Return the size of axis 0, which all inputs share."""
    return len(next(iter(inputs.values())))


def resize_batch(inputs: Inputs, batch_size: int) -> Inputs:
    """Crop or repeat every input to `batch_size` examples."""
    return {name: resize_axis(x, 0, batch_size) for name, x in inputs.items()}


def resize_length(inputs: Inputs, dynamic_axes: DynamicAxes, length: int) -> Inputs:
    """Crop or repeat every dynamic axis except the batch axis to `length`."""
    return _resize_lengths(inputs, dynamic_axes, lambda *_: length)


def find_second_length(
    inputs: Inputs, dynamic_axes: DynamicAxes, constraints: SizeConstraints = ()
) -> Inputs | None:
    """Return `inputs` at other lengths that satisfy `constraints`, or `None` if none is found."""
    candidates: list[Callable[[Tensor, int], int]] = [
        # Twice an image's side divides by any stride; a shorter text fits any position table.
        lambda x, size: 2 * size if x.is_floating_point() or size < 4 else size * 3 // 4,
        lambda _, size: max(size // 2, 2),
        lambda _, size: 2 * size,
        lambda _, size: size + 2,
        lambda _, size: max(size - 2, 2),
    ]
    for compute_size in candidates:
        resized = _resize_lengths(inputs, dynamic_axes, compute_size)
        shapes = get_shapes(resized)
        if shapes != get_shapes(inputs) and not find_violation(constraints, shapes):
            return resized
    return None


def list_shape_variations(
    inputs: Inputs, dynamic_axes: DynamicAxes, constraints: SizeConstraints = ()
) -> list[Inputs]:
    """Return the inputs on which a file is verified: batch sizes 1 and 3, and a second length."""
    variations = [resize_batch(inputs, 1), resize_batch(inputs, 3)]
    if other := find_second_length(resize_batch(inputs, 2), dynamic_axes, constraints):
        variations.append(other)
    return [x for x in variations if not find_violation(constraints, get_shapes(x))]


def _resize_lengths(
    inputs: Inputs, dynamic_axes: DynamicAxes, compute_size: Callable[[Tensor, int], int]
) -> Inputs:
    resized = {}
    for name, x in inputs.items():
        for axis in dynamic_axes[name][1:]:
            x = resize_axis(x, axis, compute_size(x, x.shape[axis]))
        resized[name] = x
    return resized

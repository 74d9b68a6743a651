"""Decompose the operator calls that torch.onnx translates wrongly or not at all."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import Node

from exporters.projected_lstm import decompose_projected_lstm

aten = torch.ops.aten
ATTENTION = aten.scaled_dot_product_attention.default
AVERAGE_POOLS = (
    aten.adaptive_avg_pool1d.default,
    aten.adaptive_avg_pool2d.default,
    aten.adaptive_avg_pool3d.default,
)
MAX_POOLS = (
    aten.adaptive_max_pool1d.default,
    aten.adaptive_max_pool2d.default,
    aten.adaptive_max_pool3d.default,
)


def decompose_for_onnx(exported: ExportedProgram) -> ExportedProgram:
    """Return an equal program, or `exported` itself if torch.onnx can translate every call."""
    table: dict[Any, Callable[..., Any]] = {}
    for node in exported.graph.nodes:
        if node.target is ATTENTION and node.meta["val"].ndim != 4:
            table[ATTENTION] = torch.export.default_decompositions()[ATTENTION]
        elif node.target in AVERAGE_POOLS and _needs_pooling_decomposition(node):
            table[node.target] = _adaptive_average_pool
        elif node.target in MAX_POOLS and _needs_pooling_decomposition(node):
            table[node.target] = _adaptive_max_pool
        elif node.target is aten.lstm.input:
            _, hidden_state, cell_state = node.meta["val"]
            if hidden_state.shape[-1] != cell_state.shape[-1]:
                table[node.target] = decompose_projected_lstm
    return exported.run_decompositions(table) if table else exported


def _needs_pooling_decomposition(node: Node) -> bool:
    """Whether torch.onnx would fail on an adaptive pooling, or specialize its input size.

    It needs a constant kernel size, equal windows for a maximum, and at most two axes for a mean.
    """
    source, output_size = node.all_input_nodes[0].meta["val"], node.args[1]
    assert isinstance(output_size, Sequence)
    if node.target in AVERAGE_POOLS and all(size == 1 for size in output_size):
        return False  # torch decomposes it to a mean.
    if node.target is aten.adaptive_avg_pool3d.default:
        return True
    sizes = zip(source.shape[-len(output_size) :], output_size, strict=True)
    return any(
        not (str(size).isdigit() and isinstance(count, int))
        or (node.target in MAX_POOLS and int(size) % count)
        for size, count in sizes
    )


def _compute_windows(size: int, count: int) -> tuple[Tensor, Tensor]:
    """Return the start and the end, of shape `[count, 1]`, of `count` windows over `size`."""
    index = torch.arange(count).unsqueeze(1)
    return index * size // count, ((index + 1) * size + count - 1) // count


def _adaptive_average_pool(x: Tensor, output_size: Sequence[int]) -> Tensor:
    """Multiply each pooled axis by an averaging matrix of shape `[size, count]`."""
    for axis, count in enumerate(output_size, start=x.ndim - len(output_size)):
        start, end = _compute_windows(x.shape[axis], count)
        position = torch.arange(x.shape[axis])
        weights = ((position >= start) & (position < end)).to(x.dtype) / (end - start).to(x.dtype)
        x = (x.transpose(axis, -1) @ weights.T).transpose(axis, -1)
    return x.contiguous()


def _adaptive_max_pool(x: Tensor, output_size: Sequence[int]) -> tuple[Tensor, Tensor]:
    """Return the maxima and their flat indices. Short windows repeat their last element."""
    first_axis = x.ndim - len(output_size)
    pooled_shape = x.shape[first_axis:]
    indices = torch.arange(x.flatten(first_axis).shape[-1]).reshape(pooled_shape).expand(x.shape)
    for axis, count in reversed(list(enumerate(output_size, start=first_axis))):
        if isinstance(count, int) and count == 1:  # Global pooling needs no gather.
            x, indices = x.unsqueeze(axis), indices.unsqueeze(axis)
        else:
            start, end = _compute_windows(x.shape[axis], count)
            windows = torch.minimum(start + torch.arange(x.shape[axis] // count + 2), end - 1)
            selection: Any = (*[slice(None)] * axis, windows)
            x, indices = x[selection], indices[selection]
        x, offsets = x.max(axis + 1)
        indices = indices.gather(axis + 1, offsets.unsqueeze(axis + 1)).squeeze(axis + 1)
    return x, indices

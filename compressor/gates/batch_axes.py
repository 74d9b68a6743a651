"""Locate the batch dimension of intermediate tensors, so that gates can differ per example."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.fx import Node

from compressor.analysis.units import Analysis
from exporters.resizing import resize_batch


@dataclass(frozen=True)
class BatchAxis:
    dim: int
    is_outer: bool
    """Whether each example's rows are contiguous, if windows or tokens share the dimension."""

    def broadcast_gates(self, values: Tensor, dim: int | None, like: Tensor) -> Tensor:
        """Reshape `values` [examples, channels] to broadcast over `like`, with channels at `dim`.

        If `dim` is None, `values` has one channel, which applies to the whole example.
        """
        repeats = like.shape[self.dim] // len(values)
        values = (
            values.repeat_interleave(repeats, 0) if self.is_outer else values.repeat(repeats, 1)
        )
        shape = [1] * like.ndim
        shape[self.dim] = len(values)
        if dim is not None:
            shape[dim] = -1
            values = values.T if dim % like.ndim < self.dim else values
        return values.to(like.dtype).reshape(shape)


@torch.no_grad()
def find_batch_axes(analysis: Analysis, nodes: set[Node]) -> dict[Node, BatchAxis]:
    """Return the batch axis of those `nodes` that have exactly one.

    The network runs on a larger batch of identical examples. The batch axis is the dimension
    whose size changes and whose slices repeat.
    """
    network, copy_count = analysis.network, analysis.network.example_batch_size + 1
    recorded = dict.fromkeys(node.name for node in nodes)
    network.run(resize_batch(resize_batch(network.example, 1), copy_count), {}, recorded)
    axes = {}
    for node in nodes:
        x: Tensor = recorded[node.name]  # type: ignore[assignment]
        resized_dims = [
            d for d, size in enumerate(analysis.trace.shapes[node]) if x.shape[d] != size
        ]
        if len(resized_dims) != 1 or x.shape[resized_dims[0]] % copy_count:
            continue
        rows = x.movedim(resized_dims[0], 0)
        outer, inner = rows.unflatten(0, (copy_count, -1)), rows.unflatten(0, (-1, copy_count))
        for is_outer, by_example in ((False, inner.transpose(0, 1)), (True, outer)):
            if (by_example - by_example[0]).abs().max() <= 1e-3 * x.abs().max():
                axes[node] = BatchAxis(resized_dims[0], is_outer)
    return axes

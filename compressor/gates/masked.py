"""Normalizations and reductions over the open channels only, as the cut model computes them."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from compressor.graph.nodes import get_argument, get_operator_name
from compressor.graph.operators import evaluate_node


def compute_masked_statistic(
    node: Node, values: dict[Node, Any], mask: Tensor, dims: list[int]
) -> Any:
    """Evaluate the `ChannelStatistic` at `node` as if the positions where `mask` is 0 were absent.

    `values` holds the node's inputs. `mask` contains 0 and 1, has the rank of the first input and
    broadcasts to it. `dims` are the reduced dimensions.
    """
    source, name = node.all_input_nodes[0], get_operator_name(node)
    x = values[source]
    if name in ("sum", "nansum", "linalg_vector_norm", "linalg_norm", "norm"):
        return evaluate_node(node, values | {source: x * mask})
    if name == "group_norm":
        group_shape = (get_argument(node, "num_groups"), -1)
        group_dims = list(range(2, x.ndim + 1))
        normalized = _normalize_masked(
            node, x.unflatten(1, group_shape), mask.unflatten(1, group_shape), group_dims
        )
        return _apply_affine(node, values, normalized.flatten(1, 2).movedim(1, -1)).movedim(-1, 1)
    if name == "layer_norm" and len(dims) == 1 and mask.numel() == x.shape[-1] == mask.shape[-1]:
        return _run_fused_layer_norm(node, values, x, mask.flatten().float())
    if name in ("layer_norm", "rms_norm"):
        return _apply_affine(node, values, _normalize_masked(node, x, mask, dims))

    squeezed_dims = [] if get_argument(node, "keepdim") else dims
    mean = _compute_mean(x, mask, dims)
    if name == "mean":
        return mean.squeeze(squeezed_dims)
    candidates = get_argument(node, "unbiased"), get_argument(node, "correction"), 1
    correction = float(next(value for value in candidates if value is not None))
    variance = _compute_mean((x - mean) ** 2, mask, dims, correction).squeeze(squeezed_dims)
    dispersion = variance.sqrt() if name.startswith("std") else variance
    return (dispersion, mean.squeeze(squeezed_dims)) if name.endswith("_mean") else dispersion


def _run_fused_layer_norm(node: Node, values: dict[Node, Any], x: Tensor, mask: Tensor) -> Tensor:
    """Use the native kernel, for a `mask` of shape [channels] with n of N channels open.

    With the open channels centered and scaled by s = √(N / n), and the others zero, the variance
    over all N is the variance over the open ones. The weight then divides by s again.
    """
    count = mask.sum().clamp_min(1)
    scale = (len(mask) / count).sqrt()
    scaled = x * (scale * mask)
    centered = scaled.addcmul(scaled.sum(-1, keepdim=True), -mask / count)
    weight = values.get(get_argument(node, "weight"), 1) * mask / scale
    bias, eps = values.get(get_argument(node, "bias")), get_argument(node, "eps")
    return torch.nn.functional.layer_norm(centered, [len(mask)], weight, bias, eps)


def _compute_mean(x: Tensor, mask: Tensor, dims: list[int], correction: float = 0) -> Tensor:
    """Return the masked sum over `dims`, divided by the open element count minus `correction`."""
    reduced_sizes = [x.shape[dim] if dim in dims else -1 for dim in range(x.ndim)]
    count = mask.float().expand(reduced_sizes).sum(dims, keepdim=True) - correction
    divisor = count.where(count > 0, 1)  # all channels of a group may be closed
    return (x * mask).sum(dims, keepdim=True) / divisor


def _normalize_masked(node: Node, x: Tensor, mask: Tensor, dims: list[int]) -> Tensor:
    if get_operator_name(node) != "rms_norm":
        x = x - _compute_mean(x, mask, dims)
    eps = get_argument(node, "eps")
    eps = torch.finfo(torch.float32).eps if eps is None else eps
    return x * mask * torch.rsqrt(_compute_mean(x * x, mask, dims) + eps)


def _apply_affine(node: Node, values: dict[Node, Any], x: Tensor) -> Tensor:
    weight, bias = get_argument(node, "weight"), get_argument(node, "bias")
    x = x * values[weight] if weight else x
    return x + values[bias] if bias else x

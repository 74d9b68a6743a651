"""Run one node of a graph, with workarounds for defects in torch's kernels."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.utils._pytree import tree_map_only

aten = torch.ops.aten


def evaluate_node(node: Node, values: Mapping[Node, Any]) -> Any:
    """Call the operator of `node`, taking the values of its input nodes from `values`."""
    args, kwargs = torch.fx.map_arg((node.args, node.kwargs), values.__getitem__)
    assert callable(node.target)
    return OPERATOR_WORKAROUNDS.get(node.target, node.target)(*args, **kwargs)  # type: ignore[arg-type]


def _run_convolution(
    x: Tensor,
    weight: Tensor,
    bias: Any = None,
    stride: Any = (1,),
    padding: Any = (0,),
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    """Slice before a strided 1×1 kernel: oneDNN's channels-last backward overruns a buffer.

    Slicing changes the rounding, so parity checks, which need no gradient, use the original kernel.
    """
    is_strided_pointwise = weight.shape[2:] == (1, 1) and max(stride) > 1 and not any(padding)
    if is_strided_pointwise and torch.is_grad_enabled():
        x, stride = x[..., :: stride[0], :: stride[-1]], (1,)
    return torch.conv2d(x, weight, bias, stride, padding, *args, **kwargs)


def _run_attention(query: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Train attention in float32 on the CPU, where bfloat16 backward is several times slower."""
    attend = aten.scaled_dot_product_attention.default
    if not (query.requires_grad and torch.is_autocast_enabled("cpu")):
        return attend(query, *args, **kwargs)
    args, kwargs = tree_map_only(
        Tensor, lambda x: x.float() if x.is_floating_point() else x, (args, kwargs)
    )
    with torch.autocast("cpu", enabled=False):
        return attend(query.float(), *args, **kwargs).bfloat16()


def _wrap_recurrent(operator: Callable[..., Any]) -> Callable[..., Any]:
    """cuDNN has a backward pass only with `train`, so set it without enabling dropout."""

    def run_recurrent(*args: Any) -> Any:
        *leading, dropout, train, is_bidirectional, is_batch_first = args
        if torch.is_grad_enabled() and not train:
            dropout, train = 0.0, True
        return operator(*leading, dropout, train, is_bidirectional, is_batch_first)

    return run_recurrent


RECURRENT_OPERATORS = (aten.lstm.input, aten.gru.input, aten.rnn_tanh.input, aten.rnn_relu.input)
OPERATOR_WORKAROUNDS: dict[Any, Callable[..., Any]] = {
    **{operator: _wrap_recurrent(operator) for operator in RECURRENT_OPERATORS},
    aten.conv2d.default: _run_convolution,
    aten.scaled_dot_product_attention.default: _run_attention,
}

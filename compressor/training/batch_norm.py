"""Re-estimate the running statistics of batch norms, and fold them into a frozen network."""

import itertools
from collections.abc import Container, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.nn.utils import fuse_conv_bn_weights

from compressor.core.devices import copy_to_device
from compressor.graph.network import Network, Override
from compressor.graph.nodes import (
    get_argument,
    get_operator_name,
    is_exclusive_tensor,
    set_argument,
)
from compressor.graph.operators import evaluate_node
from exporters.signature import Inputs

MIN_TIME_CONSTANTS = 5
"""A moving average is current after this many times 1 / momentum steps."""


def has_stale_statistics(network: Network, step_count: int) -> bool:
    """Return whether `step_count` steps in train mode are too few for any moving average."""
    momenta = (get_argument(node, "momentum") for node in _find_batch_norms(network))
    return any(step_count * momentum < MIN_TIME_CONSTANTS for momentum in momenta)


@torch.no_grad()
def estimate_statistics(network: Network, batches: Iterable[Inputs], batch_count: int) -> None:
    """Replace the running statistics by their mean over `batch_count` of `batches`.

    `network` must be in train mode. No batch is read if it has no batch norm.
    """
    if not (nodes := _find_batch_norms(network)):
        return
    for index, inputs in enumerate(itertools.islice(batches, batch_count)):
        override: Override = partial(_run_batch_norm, momentum=1 / (index + 1))
        network.run(inputs, dict.fromkeys(nodes, override))


@torch.no_grad()
def rebase_batch_norms(network: Network, batches: Iterable[Inputs]) -> None:
    """Adopt the statistics of `batches`, and change γ and β so that eval mode is unchanged.

    Train mode then computes nearly the same function as eval mode. Otherwise, if the data differs
    from that on which the model was trained, switching modes loses more than a mild cut does.
    `network` must be in eval mode on the CPU. No batch is read if it has no batch norm.
    """
    names = ("weight", "bias", "running_mean", "running_var")
    tensor_nodes = {
        n: [get_argument(n, name) for name in names] for n in _find_batch_norms(network)
    }
    moments: dict[Node, list[Tensor]] = {
        norm: []
        for norm, nodes in tensor_nodes.items()
        if all(node and is_exclusive_tensor(node) for node in nodes)
    }

    def record_moments(norm: Node, values: dict[Node, Any]) -> Tensor:
        x = values[get_argument(norm, "input")]
        moments[norm].append(torch.stack(torch.var_mean(x, [0, *range(2, x.ndim)])))
        return evaluate_node(norm, values)

    for inputs in batches if moments else ():
        network.run(copy_to_device(inputs, "cpu"), dict.fromkeys(moments, record_moments))
    for norm, batch_moments in moments.items():
        gamma, beta, mean, variance = map(network.get_tensor, tensor_nodes[norm])
        (new_variance, new_mean), eps = (
            torch.stack(batch_moments).mean(0),
            get_argument(norm, "eps"),
        )
        scale = gamma / (variance + eps).sqrt()
        beta += scale * (new_mean - mean)
        gamma.copy_(scale * (new_variance + eps).sqrt())
        mean.copy_(new_mean)
        variance.copy_(new_variance)


@torch.no_grad()
def fold_batch_norms(network: Network, preserved_nodes: Container[str]) -> Network:
    """Return a view of `network`, in eval mode, with batch norms folded into their convolutions.

    With s = γ / √(variance + ε), the weight becomes s·W and the bias β + s·(b − mean). All
    nodes keep their names, and those in `preserved_nodes` also keep their values.
    """
    view = network.copy_sharing_weights()
    for norm in _find_batch_norms(view):
        layer = get_argument(norm, "input")
        is_convolution = layer.target is torch.ops.aten.conv2d.default
        if not is_convolution or len(layer.users) > 1 or layer.name in preserved_nodes:
            continue
        names = ("weight", "bias", "running_mean", "running_var")
        nodes = [get_argument(layer, "weight"), get_argument(layer, "bias")]
        nodes += [get_argument(norm, name) for name in names]
        if all(node is None or is_exclusive_tensor(node) for node in nodes):
            weight, bias, gamma, beta, mean, variance = (n and view.get_tensor(n) for n in nodes)
            eps = get_argument(norm, "eps")
            folded = fuse_conv_bn_weights(weight, bias, mean, variance, eps, gamma, beta)
            weight.data, mean.data = folded[0].data, folded[1].data
            set_argument(layer, "bias", get_argument(norm, "running_mean"))
            layer.prepend(get_argument(norm, "running_mean"))
            norm.target, norm.args, norm.kwargs = torch.ops.aten.alias.default, (layer,), {}
    view.body.recompile()
    return view


def _find_batch_norms(network: Network) -> list[Node]:
    nodes = (node for node in network.graph.nodes if get_operator_name(node) == "batch_norm")
    return [node for node in nodes if get_argument(node, "running_mean") is not None]


def _run_batch_norm(node: Node, values: dict[Node, Any], momentum: float) -> Tensor:
    names = ("input", "weight", "bias", "running_mean", "running_var")
    tensors = {name: values.get(get_argument(node, name)) for name in names}
    options = {"momentum": momentum, "eps": get_argument(node, "eps"), "cudnn_enabled": True}
    return torch.ops.aten.batch_norm(**tensors, training=True, **options)

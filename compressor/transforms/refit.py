"""Compensate for removed channels by regressing them on the kept ones.

With x_removed ≈ A x_kept + c, a layer W x = W_kept x_kept + W_removed x_removed becomes
(W_kept + W_removed A) x_kept + W_removed c.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.fx import Node

from compressor.analysis.macs import CONVOLUTIONS
from compressor.analysis.trace import Consumer
from compressor.analysis.units import Analysis
from compressor.gates.gated import gather_unit_values, restrict_gates
from compressor.graph.network import Network
from compressor.graph.nodes import get_argument, get_operator_name, is_exclusive_tensor
from compressor.training.importance import InputMoments
from compressor.transforms.cut import cut_network


@torch.no_grad()
def create_refitter(
    analysis: Analysis, is_open: Tensor, moments: dict[str, InputMoments], device: str = "cpu"
) -> Callable[[Tensor], Network]:
    """Return a function from gates `z` to a cut network that approximates the gated network.

    `is_open` and `z` have shape [unit count]; the cut keeps the units in `is_open`. `moments`
    holds the input statistics by `Consumer.key`. The regressions do not depend on `z`, so they
    are solved once, here, on `device`.
    """
    fits = []
    for consumer in analysis.trace.consumers:
        units = analysis.get_units_along(consumer.weight, consumer.weight_dim)
        kept = gather_unit_values(is_open.float(), units) > 0
        if kept.all() or consumer.key not in moments or not is_exclusive_tensor(consumer.weight):
            continue
        offset = _find_offset_tensor(consumer)
        covariance, mean = moments[consumer.key].compute_covariance(centered=offset is not None)
        rows = covariance[kept]
        slope = torch.linalg.solve(rows[:, kept].to(device), rows[:, ~kept].to(device)).T.cpu()
        fits.append((consumer, units, kept, slope, mean[~kept] - slope @ mean[kept], offset))

    @torch.no_grad()
    def refit_and_cut(z: Tensor) -> Network:
        network, folded = analysis.network, restrict_gates(z, is_open)
        refitted: dict[str, Tensor] = {}
        for consumer, units, kept, slope, constant, offset in fits:
            name = str(consumer.weight.target)  # an einsum can consume several of its dimensions
            weight = refitted.get(name, network.get_tensor(consumer.weight))
            weight = weight.movedim(consumer.weight_dim, -1).clone()
            removed = weight[..., ~kept] * gather_unit_values(z, units)[~kept]
            # `cut_network` multiplies the kept columns by their gates, so divide by them here.
            weight[..., kept] += removed @ slope / gather_unit_values(folded, units)[kept]
            refitted[name] = weight.movedim(-1, consumer.weight_dim)
            if offset:
                node, sign = offset
                shift = (removed @ constant).reshape(len(weight), -1).sum(1)
                refitted[str(node.target)] = network.get_tensor(node) + sign * shift
        return cut_network(analysis, folded, refitted)

    return refit_and_cut


def _find_offset_tensor(consumer: Consumer) -> tuple[Node, int] | None:
    """Return a stored vector that can absorb a constant output offset, and the offset's sign."""
    if "transpose" in get_operator_name(consumer.node):
        return None  # a constant input gives an output that varies with the position
    if consumer.bias and is_exclusive_tensor(consumer.bias):
        return consumer.bias, 1
    user, *others = consumer.node.users
    is_convolution = get_operator_name(consumer.node) in CONVOLUTIONS
    if is_convolution and not others and get_operator_name(user) == "batch_norm":
        mean = get_argument(user, "running_mean")
        return (mean, -1) if mean and is_exclusive_tensor(mean) else None
    return None

"""Low-rank factorization: choose the layers to split, and their ranks."""

import itertools
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from compressor.core.settings import Settings
from compressor.cost.projection import BlockSizes
from compressor.graph.factors import (
    Factors,
    from_matrix,
    get_spatial_argument,
    is_factor,
    split_layers,
    to_matrix,
)
from compressor.graph.network import Network
from compressor.graph.nodes import get_argument, is_exclusive_tensor
from compressor.training.importance import MAX_CHANNELS, compute_recovery_factors
from compressor.transforms.base import NetworkContext, OptionalTransform
from compressor.transforms.constant_units import is_reachable_by_constant_units
from compressor.transforms.decomposition import decompose_layers, is_convolution, score_directions
from exporters.errors import CheckFailed
from exporters.parity import require_equal
from exporters.resizing import resize_batch
from exporters.signature import Inputs

FACTORIZABLE_OPERATORS = (torch.ops.aten.linear.default, torch.ops.aten.conv2d.default)
MIN_COST_FRACTION = 0.003
SECOND_LAYER_OVERHEAD = 0.1
"""As a fraction of the layer's cost: two narrow layers are slower than their MACs predict."""
SAMPLING_FRACTION = 0.07
"""Of the training budget."""
SELECTION_EXPONENT = 0.6
"""The layers that would be split to reach (budget / cost) ** exponent are split."""
MIN_KEPT_FRACTION = 0.6
"""Of the cost. Initial ranks are high, because gates can lower a rank but never raise it."""
RANK_COLUMN, LOSS_COLUMN, SAVING_COLUMN = range(3)
"""The columns of a table of rank candidates."""


class Factorization(OptionalTransform[Network, dict[str, Factors], NetworkContext]):
    """The choice maps the name of each node to split to its truncated factors."""

    name = "factorization"

    def is_enabled(self, settings: Settings) -> bool:
        return settings.may_factorize

    def choose(self, model: Network, context: NetworkContext) -> dict[str, Factors] | None:
        if not (layers := _find_layers(context)):
            return None
        batches, repeated = itertools.tee(context.sample_inputs(0.6 * SAMPLING_FRACTION, 12))
        factors = _drop_inexact_factors(
            model, decompose_layers(model, layers, context.objective, batches)
        )
        layers = [node for node in layers if node.name in factors]
        # Truncating ranks is lossy, so it must not replace a cut that is lossless.
        if not layers or is_reachable_by_constant_units(
            context.analysis, context.cost, context.budget, repeated
        ):
            return None

        # A second sample, because the directions are overfitted to the first.
        batches = context.sample_inputs(0.4 * SAMPLING_FRACTION, 6)
        scores = score_directions(split_layers(model, factors), layers, context.objective, batches)
        recovery_factors = compute_recovery_factors(context.analysis)
        candidates = [
            _list_rank_candidates(context, node, recovery_factors[node] * scores[node.name])
            for node in layers
        ]
        total = context.cost.total
        kept = (context.budget / total) ** SELECTION_EXPONENT
        savings = total - kept * total, total - max(kept, MIN_KEPT_FRACTION) * total
        ranks = zip(layers, choose_ranks(candidates, *savings), strict=True)
        return {n.name: factors[n.name].truncate(rank) for n, rank in ranks if rank} or None

    def apply(self, model: Network, choice: dict[str, Factors]) -> Network:
        return split_layers(model, choice)

    @torch.no_grad()
    def verify(
        self, model: Network, choice: dict[str, Factors], result: Network, inputs: Inputs
    ) -> float:
        """The reference has the original layers, with the factors' products as their weights."""
        reference = model.copy_sharing_weights()
        for node in reference.graph.nodes:
            if factors := choice.get(node.name):
                weight = reference.get_tensor(get_argument(node, "weight"))
                weight.data = from_matrix(factors.second @ factors.first, weight.shape)
        return require_equal(reference(**inputs), result(**inputs), "low-rank = split model")

    def describe(self, choice: dict[str, Factors], error: float) -> dict[str, Any]:
        return {"layers_split": len(choice), "split_error": error}


def choose_ranks(
    candidates: list[Tensor], selection_saving: float, rank_saving: float
) -> list[int]:
    """Return a rank for each layer, or 0 to leave it whole.

    The layers are those that would be split to save `selection_saving`. Their ranks save only
    `rank_saving`. `candidates` holds one result of `_list_rank_candidates` for each layer.
    """
    selected = zip(candidates, _minimize_loss(candidates, selection_saving), strict=True)
    return _minimize_loss([rows[1:] if rank else rows[:1] for rows, rank in selected], rank_saving)


def _find_layers(context: NetworkContext) -> list[Node]:
    analysis, network, cost, layers = context.analysis, context.analysis.network, context.cost, []
    for consumer in analysis.trace.consumers:
        node, weight, source = consumer.node, consumer.weight, consumer.source
        if (
            node.target not in FACTORIZABLE_OPERATORS
            or not source
            or analysis.matches_keep_pattern(weight)
        ):
            continue
        is_cheap = cost.get_layer_cost(node) < MIN_COST_FRACTION * cost.total
        if is_cheap or not is_exclusive_tensor(weight) or is_factor(network, str(weight.target)):
            continue
        sizes = to_matrix(network.get_tensor(weight)).shape
        if max(sizes) <= MAX_CHANNELS and min(sizes) > _get_block_size(node, context.block_sizes):
            layers.append(node)
    return layers


@torch.no_grad()
def _drop_inexact_factors(network: Network, factors: dict[str, Factors]) -> dict[str, Factors]:
    """Keep the layers whose full-rank split passes the parity check, found by bisection.

    Ill-conditioned factors lose precision in float32, which some networks amplify.
    """
    inputs = resize_batch(network.example, 3)
    expected, exact, pending = network(**inputs), dict[str, Factors](), [list(factors)]
    while pending:
        names = pending.pop()
        trial = exact | {name: factors[name] for name in names}
        try:
            require_equal(expected, split_layers(network, trial)(**inputs), "model = split model")
            exact = trial
        except CheckFailed:
            if middle := len(names) // 2:
                pending += [names[middle:], names[:middle]]
    return exact


def _list_rank_candidates(context: NetworkContext, node: Node, losses: Tensor) -> Tensor:
    """Return rows of rank, loss and saving. The first row, of zeros, leaves the layer whole.

    `losses` has shape [full rank], and holds the loss from removing each direction.
    """
    weight = context.analysis.network.get_tensor(get_argument(node, "weight"))
    row_count, column_count = to_matrix(weight).shape
    stride = get_spatial_argument(node, "stride")[1] if is_convolution(node) else 1
    block_size = _get_block_size(node, context.block_sizes)
    ranks = torch.arange(block_size, len(losses), block_size)
    kept = ranks * (row_count + stride * column_count) / weight.numel() + SECOND_LAYER_OVERHEAD
    tail_losses = losses.double().flip(0).cumsum(0).flip(0)[ranks]
    savings = context.cost.get_layer_cost(node) * (1 - kept)
    return F.pad(torch.stack([ranks, tail_losses, savings], dim=1)[kept < 1], (0, 0, 1, 0))


def _minimize_loss(candidates: list[Tensor], max_saving: float) -> list[int]:
    """Minimize loss − λ·saving in each layer, at the largest λ that stays within `max_saving`."""

    def select_rows(log_multiplier: float) -> Tensor:
        multiplier = math.exp(log_multiplier)
        return torch.stack(
            [
                rows[(rows[:, LOSS_COLUMN] - multiplier * rows[:, SAVING_COLUMN]).argmin()]
                for rows in candidates
            ]
        )

    low, high = -100.0, 100.0
    while high - low > 0.01:
        middle = (low + high) / 2
        is_within = select_rows(middle)[:, SAVING_COLUMN].sum() <= max_saving
        low, high = (middle, high) if is_within else (low, middle)
    return select_rows(low)[:, RANK_COLUMN].long().tolist()


def _get_block_size(node: Node, block_sizes: BlockSizes) -> int:
    return block_sizes.convolution if is_convolution(node) else block_sizes.matmul

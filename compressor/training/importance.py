"""Estimate each unit's importance from the Fisher information and the input covariances."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from compressor.analysis.units import FROZEN, Analysis
from compressor.gates.gated import GatedNetwork
from compressor.graph.operators import evaluate_node
from compressor.training.objective import Objective
from exporters.resizing import get_batch_size
from exporters.signature import Inputs, name_outputs

MAX_CHANNELS = 4096
"""Wider inputs get no covariance, whose memory grows with the square of the width."""
ROWS_PER_BATCH = 2048
REFERENCE_USES = 64
"""Uses of a weight per example, above which a layer recovers noticeably faster."""


@dataclass
class InputMoments:
    """Second moments of a layer's input and a constant 1, with rows weighted by their gradient."""

    total: Tensor
    """The weighted sum of outer products; shape [channels + 1, channels + 1]."""
    weight: float = 0.0
    squared_weight: float = 0.0

    def accumulate(self, rows: Tensor, gradients: Tensor) -> None:
        """Accumulate a sample of `rows`. Both arguments have shape [rows, channels]."""
        indices = torch.randperm(len(rows), device=rows.device)[:ROWS_PER_BATCH]
        weights = gradients[indices].float().norm(dim=1)  # Zero for padding and unused tokens.
        scaled = torch.nn.functional.pad(rows[indices].float(), (0, 1), value=1.0)
        scaled *= weights.sqrt()[:, None]
        self.total = self.total.to(scaled).addmm_(scaled.T, scaled)
        weights = weights.cpu().double()
        self.weight += float(weights.sum())
        self.squared_weight += float(weights.square().sum())

    def compute_covariance(self, centered: bool) -> tuple[Tensor, Tensor]:
        """Return the ridge-regularized covariance and the subtracted mean (zero if not centered).

        The ridge grows with the ratio of channels to the effective number of rows.
        """
        second = self.total / self.weight
        mean = second[-1, :-1] * centered
        covariance = second[:-1, :-1] - torch.outer(mean, mean)
        effective_rows = self.weight**2 / self.squared_weight
        mean_square = second.diagonal()[:-1]
        ridge = (0.003 + 0.1 * len(mean) / effective_rows) * covariance.diagonal().clamp_min(0)
        return covariance + torch.diag(
            ridge + 1e-4 * mean_square + 1e-6 * mean_square.mean() + 1e-20
        ), mean


@dataclass(frozen=True)
class ImportanceStatistics:
    scores: Tensor
    """The expected loss from removing each unit and refitting, up to a factor; shape [units]."""
    moments: dict[str, InputMoments]
    """Keyed by `Consumer.key`."""


@dataclass
class GateSite:
    """An operand of `node` that gates would scale along `dim`, or as a whole if that is None."""

    node: Node
    operand: Node
    dim: int | None
    units: Tensor
    recovery_factor: float
    moments: InputMoments | None = None
    curvature: Tensor | float = 0.0
    """Each position's part of its unit's squared gate gradient; shape [positions]."""

    def accumulate(self, x: Tensor, gradient: Tensor, batch_size: int) -> None:
        def to_rows(tensor: Tensor) -> Tensor:
            last = tensor if self.dim is None else tensor.movedim(self.dim, -1)
            return last.reshape(-1, len(self.units))

        x, gradient = to_rows(x), to_rows(gradient)
        if self.moments:
            self.moments.accumulate(x, gradient)
        # Squaring per example has a much lower variance than squaring per batch.
        group_count = math.gcd(batch_size, len(x))
        by_position = (
            (x * gradient).unflatten(0, (group_count, -1)).sum(1, dtype=torch.float32).cpu()
        )
        _, unit, width = self.units.unique(return_inverse=True, return_counts=True)
        by_unit = torch.zeros(group_count, len(width)).index_add(1, unit, by_position)
        self.curvature += self.recovery_factor * (by_unit.square().sum(0) / width)[unit]


def compute_recovery_factors(analysis: Analysis) -> dict[Node, float]:
    """Return, for each layer, the fraction of a pruning loss that remains after recovery.

    A weight that is used at many pixels or tokens gets more gradient samples from each example.
    """
    macs, weights = Counter[Node](), Counter[Node]()
    for mac_count in analysis.trace.mac_counts:
        macs[mac_count.node] += mac_count.macs
    for consumer in analysis.trace.consumers:
        weights[consumer.node] += analysis.trace.shapes[consumer.weight].numel()
    uses = REFERENCE_USES * analysis.network.example_batch_size
    return {layer: (1 + macs[layer] / (uses * count)) ** -0.5 for layer, count in weights.items()}


def estimate_importance(
    analysis: Analysis, objective: Objective, batches: Iterable[Inputs]
) -> ImportanceStatistics:
    """Score each unit from one forward and backward pass over each of `batches`.

    A score is the Fisher information of the unit's gate, times the fraction of its activation
    that more important channels do not predict, times its layer's recovery factor.
    """
    sites, moments, factors = [], {}, compute_recovery_factors(analysis)
    for pairs in GatedNetwork(analysis).consumers.values():
        for c, units in pairs:
            if c.source and len(units) <= MAX_CHANNELS:
                moments[c.key] = InputMoments(torch.zeros(len(units) + 1, len(units) + 1))
            operand, dim = (c.source, c.source_dim) if c.source else (c.weight, c.weight_dim)
            sites.append(
                GateSite(
                    c.node, operand, dim, torch.tensor(units), factors[c.node], moments.get(c.key)
                )
            )
    for unit, branch in analysis.branches.items():
        last_layer = max(factors.keys() & branch.nodes)
        sites.append(
            GateSite(branch.join, branch.output, None, torch.tensor([unit]), factors[last_layer])
        )

    objective.precision.prepare_network(analysis.network)
    for inputs in batches:
        _accumulate_batch(analysis, objective, sites, objective.precision.move_to_device(inputs))
    objective.precision.release_network(analysis.network)
    moments = {key: m for key, m in moments.items() if m.squared_weight > 0}

    scores = _sum_by_unit(analysis, sites, [1.0] * len(sites))
    fractions = [_compute_residual_fraction(site, scores) for site in sites]
    scores = _sum_by_unit(analysis, sites, fractions)[:-1]
    _clamp_branch_scores(analysis, scores, sites, fractions)
    for layer_moments in moments.values():
        layer_moments.total = layer_moments.total.cpu()
    return ImportanceStatistics(scores, moments)


def _clamp_branch_scores(
    analysis: Analysis, scores: Tensor, sites: list[GateSite], fractions: Sequence[Tensor | float]
) -> None:
    """Raise each branch's score to the sum over its last layer's inputs, whose terms can cancel."""
    layers = [(site, x) for site, x in zip(sites, fractions, strict=True) if site.dim is not None]
    layer_scores = {
        site.node: float(torch.as_tensor(site.curvature * x).sum()) for site, x in layers
    }
    for unit, branch in analysis.branches.items():
        if branch_layers := layer_scores.keys() & branch.nodes:
            scores[unit].clamp_(min=layer_scores[max(branch_layers)])


def _accumulate_batch(
    analysis: Analysis, objective: Objective, sites: list[GateSite], inputs: Inputs
) -> None:
    recorded: dict[tuple[Node, Node], Tensor] = {}
    operands = defaultdict(list)
    for site in sites:
        operands[site.node].append(site.operand)

    def record_operands(node: Node, values: dict[Node, Any]) -> Any:
        for operand in operands[node]:  # A separate view isolates this node's gradient.
            x = values[operand]
            x = x.view_as(x) if x.requires_grad else x.detach().requires_grad_()
            values[operand] = recorded[node, operand] = x
        return evaluate_node(node, values)

    with objective.precision.autocast():
        outputs = name_outputs(
            analysis.network.run(inputs, dict.fromkeys(operands, record_operands))
        )
    loss = objective.task.compute_fisher_loss(outputs)
    activations = [recorded[site.node, site.operand] for site in sites]
    gradients = torch.autograd.grad(loss, activations, materialize_grads=True)
    for site, x, gradient in zip(sites, activations, gradients, strict=True):
        site.accumulate(x.detach(), gradient, batch_size=get_batch_size(inputs))


def _sum_by_unit(
    analysis: Analysis, sites: list[GateSite], fractions: Sequence[Tensor | float]
) -> Tensor:
    total = torch.zeros(analysis.unit_count + 1)  # Frozen positions index the last entry.
    for site, fraction in zip(sites, fractions, strict=True):
        total.index_put_((site.units,), torch.as_tensor(site.curvature * fraction), accumulate=True)
    return total


def _compute_residual_fraction(site: GateSite, scores: Tensor) -> Tensor | float:
    """Return the fraction of each channel's mean square that higher scores do not predict."""
    if not site.moments or not site.moments.squared_weight > 0:
        return 1.0
    importance = scores[site.units].masked_fill(site.units == FROZEN, math.inf)
    order = importance.argsort(descending=True, stable=True).to(site.moments.total.device)
    covariance, mean = site.moments.compute_covariance(centered=True)
    factor, error_code = torch.linalg.cholesky_ex(covariance[order][:, order])
    if error_code:
        return 1.0
    residuals = factor.diagonal().square()[order.argsort()]
    return (residuals / (covariance.diagonal() + mean.square())).cpu()

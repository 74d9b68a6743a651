"""Train one gate for each weight, and fold the gates into the weights. No shape changes."""

from dataclasses import dataclass

import torch
from torch import Tensor

from compressor.analysis.units import Analysis, get_layer_name
from compressor.cost import counts
from compressor.gates.base import BudgetConstraint, FixedPenalty
from compressor.gates.gated import restrict_gates
from compressor.gates.weights import WeightGatedNetwork
from compressor.search.context import SearchContext
from compressor.search.fixed_penalty import PENALTY_TRAINING_END, create_penalty
from compressor.search.rounds import PruningRound
from compressor.search.size_search import GATE_TRAINING_LABEL, pretrain_network
from compressor.search.state import LearnedGates
from exporters.errors import InputError
from exporters.parity import require_equal
from exporters.resizing import resize_batch


@dataclass
class UnstructuredSearchState:
    keep_margins: Tensor | None = None
    """Of shape (gated weights,). Under `--params`, it is set when gate training starts."""


class UnstructuredSearch:
    """The strategy for `--unstructured`, with `--params` or `--penalty`."""

    def create_state(self) -> UnstructuredSearchState:
        return UnstructuredSearchState()

    def learn_gates(self, context: SearchContext, state: UnstructuredSearchState) -> LearnedGates:
        network, settings = context.state.network, context.settings
        analysis = context.analyze_network()
        gated_network = WeightGatedNetwork(analysis)
        constraint: BudgetConstraint | FixedPenalty
        if settings.goal.params:
            allowed_count = count_allowed_weights(analysis, settings.goal.params)
            if state.keep_margins is None:
                pretrain_network(context)
                state.keep_margins = _compute_weight_margins(gated_network, allowed_count)
            constraint = BudgetConstraint(torch.sum, allowed_count, state.keep_margins)
        else:
            sizes = torch.tensor(
                [network.get_tensor(weight).numel() for weight in gated_network.weights]
            )
            layer_names = [get_layer_name(weight) for weight in gated_network.weights]
            constraint = create_penalty(layer_names, torch.repeat_interleave(sizes), settings)
        gates = context.train_gates(analysis, constraint, GATE_TRAINING_LABEL, PENALTY_TRAINING_END)

        z = gates.compute_test_gates()
        if settings.goal.params:
            kept_indices = gates.logits.topk(allowed_count).indices
            z = restrict_gates(z, torch.zeros_like(z).index_fill(0, kept_indices, 1))
        sparse, inputs = gated_network.fold_gates(z), resize_batch(network.example, 3)
        with torch.no_grad():
            error = require_equal(gated_network(inputs, z), sparse(**inputs), "gated = cut")
        context.rounds.append(
            PruningRound(
                progress=context.progress,
                unit_count=gated_network.gate_count,
                kept_count=int(z.count_nonzero()),
                gate_history=gates.history,
                cut_error=error,
            )
        )
        return LearnedGates.create_open(context.analyze_network(sparse))


def count_allowed_weights(dense: Analysis, fraction: float) -> int:
    """Return how many gated weights may be non-zero if `fraction` of all parameters remains."""
    total_count, gated_count = (
        counts.count_parameters(dense).total,
        WeightGatedNetwork(dense).gate_count,
    )
    allowed_count = int(fraction * total_count - (total_count - gated_count))
    if allowed_count < 1:
        raise InputError(
            f"--params {fraction:g} is out of reach; {1 - gated_count / total_count:.3g} of the "
            "parameters are biases, norms, embeddings or kept layers, which get no gates"
        )
    return allowed_count


@torch.no_grad()
def _compute_weight_margins(gated_network: WeightGatedNetwork, allowed_count: int) -> Tensor:
    """Return log(w² / Σ w² over the layer), minus that of the last weight within the budget."""
    scores = gated_network.sum_gated_weights(
        lambda w: (w.square() / (w.square().sum() + 1e-30) + 1e-30).log()
    )
    return scores - scores.topk(allowed_count).values[-1]

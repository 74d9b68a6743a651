"""Train gates under a fixed λ, as the papers do: the gates alone determine the size."""

import torch
from torch import Tensor

from compressor.analysis.units import matches_pattern
from compressor.core.settings import Settings
from compressor.core.settings.goal import parse_layer_penalty
from compressor.cost import counts
from compressor.cost.projection import BlockSizes, project_onto_budget
from compressor.gates.base import FixedPenalty
from compressor.search.context import SearchContext
from compressor.search.size_search import GATE_TRAINING_LABEL
from compressor.search.state import LearnedGates

PENALTY_TRAINING_END = 0.75
"""The progress at which gate training ends and recovery starts."""


class FixedPenaltySearch:
    """The strategy for `--penalty`. It has one training phase, and therefore no state."""

    def create_state(self) -> None:
        return None

    def learn_gates(self, context: SearchContext, state: None) -> LearnedGates:
        analysis = context.analyze_network()
        layer_names = [family.name for family in analysis.families]
        penalty = create_penalty(
            layer_names, torch.from_numpy(analysis.family_by_unit), context.settings
        )
        gates = context.train_gates(analysis, penalty, GATE_TRAINING_LABEL, PENALTY_TRAINING_END)
        # An unreachable budget selects the best unit of each layer, so that none becomes empty.
        is_required = project_onto_budget(
            analysis, counts.count_macs(analysis), gates.logits.detach(), -1, BlockSizes()
        )
        return context.finish_gate_round(gates, (gates.compute_test_gates() > 0) | is_required)


def create_penalty(
    layer_names: list[str], layer_indices: Tensor, settings: Settings
) -> FixedPenalty:
    """Assign each gate the λ of the last `--layer-penalty` that matches its layer, or `--penalty`.

    `layer_indices`, of shape (gates,), indexes `layer_names`.
    """
    rules = [("*", settings.goal.penalty), *map(parse_layer_penalty, settings.goal.layer_penalty)]
    penalties = [
        next(penalty for pattern, penalty in reversed(rules) if matches_pattern(name, pattern))
        for name in layer_names
    ]
    return FixedPenalty(torch.tensor(penalties)[layer_indices], layer_indices)

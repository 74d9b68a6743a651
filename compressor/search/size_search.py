"""Reach a size or speed goal: apply the network transforms, then train gates to the budget."""

from dataclasses import dataclass
from typing import Literal

from compressor.analysis.units import Analysis
from compressor.cost.projection import compute_minimum_counts, project_onto_budget
from compressor.graph.gathers import insert_gathers
from compressor.graph.network import Network
from compressor.search.context import SearchContext
from compressor.search.goals import Goal
from compressor.search.state import GateRound, LearnedGates

PRETRAINING_END = 0.1
"""With `--from-scratch`, the progress until which the weights train before units are scored."""
GATE_TRAINING_END = 0.35
"""The progress at which gate training ends and recovery starts."""
MIN_GATE_TRAINING_FRACTION = 0.05
MAX_GATHERED_MINIMUM_COST = 0.8
"""Gathers are inserted only if this fraction of the budget remains reachable with them."""
GATE_TRAINING_LABEL = "Learning gates"


@dataclass
class SizeSearchState:
    stage: Literal["transforms", "channel_round", "final_round"] = "transforms"
    """`channel_round` runs only if the features after a flatten are to be gated individually."""
    gate_round: GateRound | None = None
    budget: float | None = None
    """The cost that the final round is to reach. It may depend on timings."""


@dataclass(frozen=True)
class SizeSearch:
    """The strategy for `--speedup`, `--macs` and `--params`."""

    goal: Goal

    def create_state(self) -> SizeSearchState:
        return SizeSearchState()

    def learn_gates(self, context: SearchContext, state: SizeSearchState) -> LearnedGates:
        if state.stage == "transforms":
            if not context.state.finished_sizes:
                pretrain_network(context)
            context.apply_transforms(self.goal.cost_model, self.goal.budget, self.goal.block_sizes)
            state.stage = "channel_round"
        if state.stage == "channel_round":
            if context.settings.has_input_gates:
                self._run_channel_round(context, state)
            state.stage = "final_round"
        return self._run_final_round(context, state)

    def _run_channel_round(self, context: SearchContext, state: SizeSearchState) -> None:
        """Cut halfway to the budget, and then gather the flattened features.

        A gather freezes the channels before the flatten, so those are cut first.
        """
        analysis = context.analyze_network()
        if analysis.unit_count and analysis.find_flattened_input_layers(frozen=False):
            network = self._cut_halfway(context, state, analysis)
            context.state.network = self._gather_features(context, network)

    def _cut_halfway(
        self, context: SearchContext, state: SizeSearchState, analysis: Analysis
    ) -> Network:
        """Return the network after a round that goes halfway to the budget on a log scale."""
        cost = context.compute_cost(self.goal.cost_model, analysis)
        budget, block_sizes = (self.goal.budget * cost.total) ** 0.5, self.goal.block_sizes
        if state.gate_round is None:
            end = (context.progress + GATE_TRAINING_END) / 2
            state.gate_round = GateRound(context.score_units(analysis, end), end)
        gate_round = state.gate_round
        gates = context.train_gates_to_budget(
            analysis, cost, budget, gate_round, block_sizes, GATE_TRAINING_LABEL
        )
        state.gate_round = None
        is_open = project_onto_budget(analysis, cost, gates.logits.detach(), budget, block_sizes)
        learned_gates = context.finish_gate_round(gates, is_open, gate_round.importance)
        return context.cut_and_refit(learned_gates)

    def _gather_features(self, context: SearchContext, network: Network) -> Network:
        layers = context.analyze_network(network).find_flattened_input_layers(frozen=False)
        analysis = context.analyze_network(insert_gathers(network, layers))
        cost = context.compute_cost(self.goal.cost_model, analysis)
        minimum_cost = cost(compute_minimum_counts(analysis, self.goal.block_sizes))
        is_reachable = minimum_cost <= MAX_GATHERED_MINIMUM_COST * self.goal.budget
        return analysis.network if is_reachable else network

    def _run_final_round(self, context: SearchContext, state: SizeSearchState) -> LearnedGates:
        analysis = context.analyze_network()
        if not analysis.unit_count:
            return LearnedGates.create_open(analysis)
        cost = context.compute_cost(self.goal.cost_model, analysis)
        if state.gate_round is None or state.budget is None:
            state.gate_round, state.budget = self._plan_final_round(context, analysis)
        gates = context.train_gates_to_budget(
            analysis,
            cost,
            state.budget,
            state.gate_round,
            self.goal.block_sizes,
            GATE_TRAINING_LABEL,
        )
        context.trainer.report_progress("Confirming the size", context.progress)
        with context.trainer.budget.pause():
            is_open = self.goal.select_final_units(analysis, gates.logits.detach())
            return context.finish_gate_round(gates, is_open, state.gate_round.importance)

    def _plan_final_round(
        self, context: SearchContext, analysis: Analysis
    ) -> tuple[GateRound, float]:
        """Score the units, and return the round with its calibrated budget."""
        importance = context.score_units(analysis, GATE_TRAINING_END)
        with context.trainer.budget.pause():
            budget = self.goal.calibrate_budget(analysis, importance.scores)
        end = min(max(GATE_TRAINING_END, context.progress + MIN_GATE_TRAINING_FRACTION), 1)
        return GateRound(importance, end), budget


def pretrain_network(context: SearchContext) -> None:
    """With `--from-scratch`, train without gates so that importance scores carry information."""
    if context.settings.training.from_scratch:
        context.trainer.train(context.state.network, "Training from scratch", PRETRAINING_END)

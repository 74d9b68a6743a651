"""The operations from which strategies are built: transform, score, train gates, cut and refit."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Protocol

import torch
from torch import Tensor

from compressor.analysis.units import Analysis
from compressor.core.devices import copy_to_device
from compressor.core.memory import reclaim_memory
from compressor.core.settings import Settings
from compressor.cost import counts
from compressor.cost.base import CostModel
from compressor.cost.polynomial import CostPolynomial
from compressor.cost.projection import MIN_KEEP_MARGIN, BlockSizes, compute_keep_margins
from compressor.data.dataset import Batch
from compressor.gates.base import BudgetConstraint, FixedPenalty, Gates
from compressor.gates.gated import restrict_gates
from compressor.gates.methods import create_gates
from compressor.graph.gathers import remove_identity_gathers
from compressor.graph.network import Network
from compressor.graph.unused_tokens import skip_unused_tokens
from compressor.search.rounds import PruningRound, Round, TransformRound
from compressor.search.state import GateRound, LearnedGates, SearchState
from compressor.training.importance import ImportanceStatistics, estimate_importance
from compressor.training.trainer import Trainer
from compressor.transforms.base import NetworkContext
from compressor.transforms.pruning import GateValues, Pruning
from compressor.transforms.refit import create_refitter
from compressor.transforms.registry import NETWORK_TRANSFORMS
from exporters.resizing import get_batch_size, resize_batch
from exporters.signature import Inputs

SCORING_FRACTION = 0.4
"""The largest fraction of a round that is spent on estimating importance."""
REFIT_SAMPLING_FRACTION = 0.03
"""The fraction of the training budget that estimates moments for a round that stored none."""
MAX_SAMPLED_BATCHES = 24
GATED_RATE_MULTIPLIER = 0.3
"""Learning-rate multiplier during gate training; at 1, gate noise degrades pretrained weights."""


class SearchStrategy[State](Protocol):
    """An algorithm that decides the structure of the network for one size."""

    def create_state(self) -> State:
        """Return the initial state: None, or a dataclass with a row in `storage.records`."""

    def learn_gates(self, context: "SearchContext", state: State, /) -> LearnedGates:
        """Continue from `state`, updating it in place, and return the gates of the last cut."""


@dataclass
class SearchContext:
    trainer: Trainer
    rounds: list[Round]
    state: SearchState

    @property
    def settings(self) -> Settings:
        return self.trainer.settings

    @property
    def progress(self) -> float:
        """The fraction of the current size's training budget that is spent."""
        return self.trainer.budget.progress

    def analyze_network(self, network: Network | None = None) -> Analysis:
        """Analyze `network`, by default the current one, with the layers of `--keep` frozen."""
        return Analysis(network or self.state.network, self.settings.transforms.keep)

    def compute_cost(self, cost_model: CostModel, analysis: Analysis) -> CostPolynomial:
        """Build the cost polynomial. Timing new layers does not count against the budget."""
        with self.trainer.budget.pause():
            return cost_model.predict_cost(analysis)

    def apply_transforms(
        self, cost_model: CostModel, budget: float, block_sizes: BlockSizes
    ) -> None:
        """Run each enabled network transform on the current network, on the way to `budget`."""
        analysis = None
        for transform in NETWORK_TRANSFORMS:
            if not transform.is_enabled(self.settings):
                continue
            network, analysis = self.state.network, analysis or self.analyze_network()
            context = NetworkContext(
                analysis=analysis,
                cost=self.compute_cost(cost_model, analysis),
                budget=budget,
                block_sizes=block_sizes,
                objective=self.trainer.objective,
                sample_inputs=self.sample_inputs,
            )
            if result := transform.run(network, context, resize_batch(network.example, 3)):
                self.state.network, analysis = result.model, None
                self.rounds.append(TransformRound(self.progress, transform.name, result.details))

    def score_units(self, analysis: Analysis, end: float) -> ImportanceStatistics:
        """Estimate each unit's importance, at the start of a round that ends at progress `end`."""
        samples = self.sample_inputs(SCORING_FRACTION * (end - self.progress))
        return estimate_importance(analysis, self.trainer.objective, samples)

    def train_gates_to_budget(
        self,
        analysis: Analysis,
        cost: CostPolynomial,
        budget: float,
        gate_round: GateRound,
        block_sizes: BlockSizes,
        label: str,
    ) -> Gates:
        """Initialize gates from the round's importance scores, and train them to `budget`."""
        scores, rate_multiplier = gate_round.importance.scores, GATED_RATE_MULTIPLIER
        margins = compute_keep_margins(analysis, cost, scores, budget, block_sizes)
        if self.settings.training.from_scratch:  # early scores are noisy: any gate may yet close
            margins, rate_multiplier = margins.clamp_max(MIN_KEEP_MARGIN), 1
        constraint = BudgetConstraint(cost.evaluate_units, budget, margins)
        return self.train_gates(analysis, constraint, label, gate_round.end, rate_multiplier)

    def train_gates(
        self,
        analysis: Analysis,
        constraint: BudgetConstraint | FixedPenalty,
        label: str,
        end: float,
        rate_multiplier: float = 1,
    ) -> Gates:
        """Train gates and weights until progress `end`. The progress display shows `label`."""
        gates = create_gates(analysis, constraint, self.settings)
        self.trainer.train(analysis.network, label, end, gates, rate_multiplier=rate_multiplier)
        return gates

    def finish_gate_round(
        self, gates: Gates, is_open: Tensor, importance: ImportanceStatistics | None = None
    ) -> LearnedGates:
        """Log the round. `is_open`, of shape (units,), selects the units that remain."""
        analysis, z = gates.gated_network.analysis, gates.compute_test_gates()
        count_macs = counts.count_macs(analysis).evaluate_units
        self.rounds.append(
            PruningRound(
                progress=self.progress,
                unit_count=analysis.unit_count,
                kept_count=int(is_open.sum()),
                expected_flops=2 * float(count_macs(gates.compute_open_probability().detach())),
                macs_before_projection=round(float(count_macs(z > 0))),
                macs=round(float(count_macs(is_open))),
                gate_history=gates.history,
            )
        )
        return LearnedGates(analysis, z, is_open, importance.moments if importance else None)

    def cut_and_refit(self, learned_gates: LearnedGates) -> Network:
        """Cut the closed units, check the cut against the gated network, and refit the weights."""
        analysis, is_open, objective = (
            learned_gates.analysis,
            learned_gates.is_open,
            self.trainer.objective,
        )
        if is_open.all() and (learned_gates.z == 1).all():
            return analysis.network
        z = restrict_gates(learned_gates.z, is_open)
        pruning, choice = Pruning(), GateValues(analysis, z)
        pruned = pruning.apply(analysis.network, choice)
        batches = list(itertools.islice(self.trainer.batches, 2))
        last_round = self.rounds[-1]
        assert isinstance(last_round, PruningRound)
        inputs = copy_to_device(resize_batch(batches[0][0], 3), "cpu")
        last_round.cut_error = pruning.verify(analysis.network, choice, pruned, inputs)
        objective.distiller.apply_cut(analysis, is_open, {node.name for node in pruned.graph.nodes})

        moments = learned_gates.moments
        if moments is None:
            samples = self.sample_inputs(REFIT_SAMPLING_FRACTION)
            moments = estimate_importance(analysis, objective, samples).moments
        # After a long round the weights are adapted to the gates, and after a short one they are
        # not, so both the gated and the ungated network are tried as the refit's target.
        refit = create_refitter(analysis, is_open, moments, objective.precision.device)
        candidates = itertools.chain(
            iter([pruned]), map(refit, (learned_gates.z, torch.ones_like(z)))
        )
        del pruned  # only the best candidate so far stays in memory
        best = min(
            candidates,
            key=lambda network: sum(self.compute_losses(network, batches, batch_statistics=True)),
        )
        has_lost_branches = not is_open[list(analysis.branches)].all()
        return skip_unused_tokens(best) if has_lost_branches else best

    def remove_unused_gathers(self, network: Network) -> Network:
        """Remove the gathers that keep every feature. Distillation then reads their inputs."""
        simplified, distiller = remove_identity_gathers(network), self.trainer.objective.distiller
        remaining = {node.name for node in simplified.graph.nodes}
        removed = {node.name: node for node in network.graph.nodes if node.name not in remaining}
        for index, (pair, bound) in enumerate(distiller.feature_bounds):
            if gather := removed.get(pair.student.node):
                tap = replace(pair.student, node=gather.all_input_nodes[0].name)
                distiller.feature_bounds[index] = replace(pair, student=tap), bound
        return simplified

    @torch.no_grad()
    def compute_losses(
        self, network: Network, batches: list[Batch], batch_statistics: bool = False
    ) -> list[float]:
        """Return each batch's loss. With `batch_statistics`, batch norms run in training mode."""
        reclaim_memory(network)
        objective = self.trainer.objective
        network = objective.precision.create_inference_view(network)
        network.train(batch_statistics, dropout=False)
        return [float(objective(network, batch)) for batch in batches]

    def sample_inputs(
        self, fraction: float, max_batch_count: int = MAX_SAMPLED_BATCHES
    ) -> Iterator[Inputs]:
        """Yield at least one batch of training inputs, within `fraction` of the budget."""
        end = self.progress + fraction
        for inputs, _ in itertools.islice(self.trainer.batches, max_batch_count):
            yield inputs
            self.trainer.budget.add_examples(get_batch_size(inputs))
            if self.progress >= end:
                return

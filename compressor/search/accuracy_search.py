"""Search for the fastest model whose accuracy drop is within `--max-drop`.

The uncut model is evaluated first, and is the result unless a cut passes and is faster. The budget
then goes to three trials: a short probe, one long recovery at the size that the probe predicts, and
a correction. Each trial starts from the smallest earlier candidate that is large enough.
"""

from dataclasses import dataclass, field

from compressor.analysis.units import Analysis
from compressor.cost.latency import LatencyModel
from compressor.cost.profiler import LatencySource
from compressor.cost.projection import project_onto_budget
from compressor.graph.gathers import remove_identity_gathers
from compressor.graph.network import Network
from compressor.search.candidate_evaluation import CandidateEvaluator
from compressor.search.context import SearchContext
from compressor.search.rounds import CandidateRound, Int8Coverage, select_fastest
from compressor.search.size_prediction import predict_cost_fraction
from compressor.search.state import GateRound, LearnedGates
from compressor.training.batch_norm import rebase_batch_norms
from compressor.training.feature_pairs import FeaturePair

TRIAL_ENDS = (0.4, 0.8, 1.0)
"""The progress of the training budget at which each trial ends."""
REBASE_FRACTION, REBASE_BATCH_COUNT = 0.01, 8
"""The limits of the sample from which batch norms take the statistics of the training data."""
MIN_TRIAL_FRACTION = 0.1
"""A trial is skipped if less of the budget than this remains for it."""
MIN_COST_RATIO = 1.08
"""The smallest cost ratio for which a trial cuts. Below it, a trial only continues the recovery."""
MIN_TRANSFORM_COST_RATIO = 1.5
"""Below this cost ratio, sampling for a transform takes longer than the transform saves."""
SCORING_SPAN, GATE_TRAINING_FRACTION = 0.15, 0.15
"""The round length from which scoring takes its share, and the gates' fraction of a trial."""
SEARCH_LABEL = "Searching"


@dataclass
class Candidate:
    network: Network | None
    """None for the uncut network, which checkpoints need not store."""
    feature_pairs: list[FeaturePair]
    """The tensors of `network` that distillation matches."""
    result: CandidateRound | None = None
    """None until the candidate is evaluated."""


@dataclass
class Trial:
    """The cut and the recovery that are in progress on the search's current network."""

    end: float
    budget: float | None
    """The cost that the pending cut must reach; None once only the recovery remains."""
    gate_round: GateRound | None = None


@dataclass
class AccuracySearchState:
    candidates: list[Candidate] = field(default_factory=list)
    """The uncut network, and then the result of each trial."""
    trial: Trial | None = None


@dataclass(frozen=True)
class AccuracySearch:
    """The strategy for `--max-drop` without a size goal, and for a run without a goal."""

    uncut: Analysis
    latency_source: LatencySource
    evaluator: CandidateEvaluator

    def create_state(self) -> AccuracySearchState:
        return AccuracySearchState()

    def learn_gates(self, context: SearchContext, state: AccuracySearchState) -> LearnedGates:
        if not state.candidates:
            state.candidates.append(Candidate(None, context.trainer.objective.distiller.pairs))
        baseline = self._evaluate_baseline(context, state.candidates[0])
        with context.trainer.budget.pause():
            batch = context.settings.deployment.batch
            cost_model = LatencyModel(
                self.uncut, self.latency_source, batch, baseline.int8 != "none"
            )
        while True:
            results = [
                self._evaluate_candidate(context, cost_model, each, baseline.int8)
                for each in state.candidates
            ]
            state.trial = state.trial or self._start_trial(context, cost_model, state, results)
            if state.trial is None:
                break
            self._finish_trial(context, cost_model, state.trial)
            pairs = context.trainer.objective.distiller.pairs
            state.candidates.append(Candidate(context.state.network, pairs))
            state.trial = None

        best = state.candidates[select_fastest(results)]
        return LearnedGates.create_open(context.analyze_network(self._get_network(best)))

    def _get_network(self, candidate: Candidate) -> Network:
        return candidate.network or self.uncut.network

    def _evaluate_baseline(self, context: SearchContext, uncut: Candidate) -> CandidateRound:
        if uncut.result is None:
            context.trainer.report_progress("Evaluating the uncut model", context.progress)
            with context.trainer.budget.pause():
                uncut.result = self.evaluator.evaluate_uncut(self.uncut.network)
            context.rounds.append(uncut.result)
        return uncut.result

    def _evaluate_candidate(
        self,
        context: SearchContext,
        cost_model: LatencyModel,
        candidate: Candidate,
        int8: Int8Coverage,
    ) -> CandidateRound:
        if candidate.result is None:
            context.trainer.report_progress("Evaluating a candidate", context.progress)
            with context.trainer.budget.pause():
                network = self._get_network(candidate)
                cost = cost_model.predict_cost(context.analyze_network(network))
                fraction = cost.total / cost_model.dense_cost
                candidate.result = self.evaluator.evaluate_cut(
                    network, context.progress, fraction, int8
                )
            context.rounds.append(candidate.result)
        return candidate.result

    def _start_trial(
        self,
        context: SearchContext,
        cost_model: LatencyModel,
        state: AccuracySearchState,
        results: list[CandidateRound],
    ) -> Trial | None:
        """Select the trial's size and first network, and apply the network transforms to it."""
        ends = (end for end in TRIAL_ENDS if end - context.progress >= MIN_TRIAL_FRACTION)
        if not self.uncut.unit_count or (end := next(ends, None)) is None:
            return None
        fraction = predict_cost_fraction(results, end, context.settings.goal.primary[1])
        eligible = [
            i for i, x in enumerate(results) if x.cost_fraction * MIN_COST_RATIO >= fraction
        ]
        index = min(reversed(eligible), key=lambda i: results[i].cost_fraction)
        candidate, cost_ratio = state.candidates[index], results[index].cost_fraction / fraction
        context.state.network = self._get_network(candidate).copy()
        context.trainer.objective.distiller.reset_pairs(candidate.feature_pairs)
        if candidate.network is None:
            batches = context.sample_inputs(REBASE_FRACTION, REBASE_BATCH_COUNT)
            rebase_batch_norms(context.state.network, batches)
        elif cost_ratio < MIN_COST_RATIO:
            return Trial(end, budget=None)
        budget = fraction * cost_model.dense_cost
        if cost_ratio >= MIN_TRANSFORM_COST_RATIO:
            context.apply_transforms(cost_model, budget, cost_model.block_sizes)
        return Trial(end, budget)

    def _finish_trial(self, context: SearchContext, cost_model: LatencyModel, trial: Trial) -> None:
        if trial.budget is not None:
            self._prune_network(context, cost_model, trial, trial.budget)
            trial.budget = trial.gate_round = None
        context.trainer.train(context.state.network, SEARCH_LABEL, trial.end, decay=True)

    def _prune_network(
        self, context: SearchContext, cost_model: LatencyModel, trial: Trial, budget: float
    ) -> None:
        analysis, block_sizes = context.analyze_network(), cost_model.block_sizes
        cost = context.compute_cost(cost_model, analysis)
        if not analysis.unit_count or cost.total <= budget:
            return
        if trial.gate_round is None:
            scoring_end = min(context.progress + SCORING_SPAN, (context.progress + trial.end) / 2)
            importance = context.score_units(analysis, scoring_end)
            end = context.progress + GATE_TRAINING_FRACTION * (trial.end - context.progress)
            trial.gate_round = GateRound(importance, end)
        gates = context.train_gates_to_budget(
            analysis, cost, budget, trial.gate_round, block_sizes, SEARCH_LABEL
        )
        is_open = project_onto_budget(analysis, cost, gates.logits.detach(), budget, block_sizes)
        learned_gates = context.finish_gate_round(gates, is_open, trial.gate_round.importance)
        context.state.network = remove_identity_gathers(context.cut_and_refit(learned_gates))

"""DECORE (Alwani, Wang and Madhavan, 2022): a Bernoulli policy keeps each unit with chance σ(w).

    reward = (units dropped for the example) × (1 if its prediction is correct, else −λ)

The paper counts dropped units per layer. Under a budget, the count is replaced by their cost in
the whole network, and λ is controlled. A critic predicts each example's correctness: REINFORCE
estimates the gradient of the residual, and that of the predicted reward is computed exactly.
"""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from compressor.core.settings import Settings
from compressor.gates.base import (
    BudgetConstraint,
    Gates,
    GatesSnapshot,
    SparsityTarget,
)
from compressor.gates.gated import GatedNetwork
from compressor.gates.regression import PendingUpdates, RunningRegression
from compressor.graph.network import NodeValues
from compressor.tasks.outcome import BatchOutcome
from exporters.resizing import get_batch_size
from exporters.signature import Inputs

PUBLISHED_LEARNING_RATE = 0.01


class DecoreGates(Gates):
    INITIAL_LOGIT = 6.9

    def __init__(
        self, gated_network: GatedNetwork, target: SparsityTarget, settings: Settings
    ) -> None:
        super().__init__(gated_network, target, settings)
        self.has_budget = isinstance(target, BudgetConstraint)
        has_critic = self.has_budget if self.settings.baseline is None else self.settings.baseline
        self.critic = RunningRegression() if has_critic else None
        self.unit_costs, self.layer_indices = (
            torch.ones(gated_network.gate_count),
            torch.zeros(gated_network.gate_count).long(),
        )
        if isinstance(target, BudgetConstraint):
            self.unit_costs = target.compute_marginal_costs()
        else:
            self.layer_indices, self.lambdas = target.layer_indices, target.lambdas
        self.layer_count = int(self.layer_indices.max()) + 1
        self.mask = torch.ones(1, gated_network.gate_count)
        """The most recent sample; shape [examples, gates]."""

    def __call__(self, inputs: Inputs, recorded_values: NodeValues | None = None) -> Any:
        noise = self.gated_network.sample_noise(get_batch_size(inputs), self.logits.device)
        self.mask = (noise < self.compute_open_probability()).float()
        return self.gated_network(inputs, self.mask, recorded_values=recorded_values)

    def compute_open_probability(self) -> Tensor:
        return torch.sigmoid(self.logits)

    def compute_test_gates(self) -> Tensor:
        p = self.compute_open_probability().detach()
        return torch.where(p < 0.5, 0, p if self.has_budget else 1)

    def compute_method_loss(self, outcome: BatchOutcome, updates: PendingUpdates) -> Tensor:
        """Return a surrogate whose gradient is the negative of the policy gradient."""
        correctness = outcome.compute_correctness(self.has_budget).to(self.logits.device)
        baseline = None
        if self.critic:
            confidence = outcome.compute_teacher_confidence().to(self.logits.device)
            features = torch.stack(
                [torch.ones_like(confidence), confidence, confidence.square()], dim=1
            )
            baseline = confidence if self.critic.is_empty else self.critic.predict(features)[:, 0]
            updates.append(partial(self.critic.update, features, correctness[:, None]))
        return -self.logits @ self.estimate_policy_gradient(correctness, baseline)

    @torch.no_grad()
    def estimate_policy_gradient(self, correctness: Tensor, baseline: Tensor | None) -> Tensor:
        """Return an unbiased estimate of the expected reward's gradient; shape [gates].

        Args:
            correctness: in [0, 1] for each example of `mask`; shape [examples].
            baseline: the critic's prediction of `correctness`, if there is a critic.
        """
        p = self.compute_open_probability()
        layer_savings = p.new_zeros(len(correctness), self.layer_count)
        layer_savings.index_add_(1, self.layer_indices, (1 - self.mask) * self.unit_costs)
        scores = (self.mask - p) * layer_savings.index_select(1, self.layer_indices)
        factors = self._compute_reward_factors(correctness)
        if baseline is None:
            return (scores * factors).mean(0)
        predicted_factors = self._compute_reward_factors(baseline)
        residual_gradient = (scores * (factors - predicted_factors)).mean(0)
        # Under a budget, the controlled multiplier already accounts for the predicted reward.
        mean_factor = 0 if self.has_budget else predicted_factors.mean(0)
        return residual_gradient - mean_factor * self.unit_costs * p * (1 - p)

    def create_snapshot(self) -> GatesSnapshot:
        return replace(super().create_snapshot(), critic=self.critic)

    def restore(self, snapshot: GatesSnapshot) -> None:
        super().restore(snapshot)
        self.critic = snapshot.critic

    def _compute_reward_factors(self, correctness: Tensor) -> Tensor:
        """Return the reward's second factor, which broadcasts to [examples, gates]."""
        if not self.has_budget:
            return correctness[:, None] - self.lambdas * (1 - correctness[:, None])
        return correctness[:, None] - 1  # Divided by 1 + λ, without the controlled constant.

    def _compute_learning_rate(self, increment: float) -> float:
        if self.has_budget:
            return super()._compute_learning_rate(increment)
        return PUBLISHED_LEARNING_RATE

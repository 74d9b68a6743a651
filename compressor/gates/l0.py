"""Hard-concrete gates (Louizos, Welling and Kingma, 2018). Their logits are the paper's log α."""

import math
from typing import Any

import torch
from torch import Tensor

from compressor.core.settings import Settings
from compressor.gates.base import FixedPenalty, Gates, SparsityTarget
from compressor.gates.regression import PendingUpdates
from compressor.graph.network import NodeValues
from compressor.tasks.outcome import BatchOutcome
from exporters.resizing import get_batch_size
from exporters.signature import Inputs


class L0Gates(Gates):
    INITIAL_LOGIT = 3.0

    def __init__(self, gated_network: Any, target: SparsityTarget, settings: Settings) -> None:
        super().__init__(gated_network, target, settings)
        self.penalties = torch.zeros(())
        """λ₀ times the number of weights under each gate."""
        if isinstance(target, FixedPenalty):
            self.penalties = target.lambdas * gated_network.sum_gated_weights(torch.ones_like)

    def __call__(self, inputs: Inputs, recorded_values: NodeValues | None = None) -> Any:
        if self.settings.sampling == "local":
            u = self.gated_network.sample_noise(get_batch_size(inputs), self.logits.device)
        else:
            u = torch.rand_like(self.logits)
        return self.gated_network(inputs, self.sample_gates(u), recorded_values=recorded_values)

    def sample_gates(self, u: Tensor) -> Tensor:
        """Map uniform noise `u`, of shape [gates] or [examples, gates], to gate values."""
        concrete = torch.sigmoid((u.logit(eps=1e-6) + self.logits) / self.settings.beta)
        return self._stretch_and_clamp(concrete)

    def compute_open_probability(self, logits: Tensor | None = None) -> Tensor:
        beta, gamma, zeta = self.settings.beta, self.settings.gamma, self.settings.zeta
        log_alpha = self.logits if logits is None else logits
        return torch.sigmoid(log_alpha - beta * math.log(-gamma / zeta))

    def compute_test_gates(self) -> Tensor:
        if self.settings.test_gate == "median":
            return self.sample_gates(torch.full_like(self.logits, 0.5)).detach()
        return self._stretch_and_clamp(torch.sigmoid(self.logits)).detach()

    def compute_method_loss(self, outcome: BatchOutcome, updates: PendingUpdates) -> Tensor:
        """Return Σ (λ₀ + ½λ₂w²) P(z ≠ 0) over the gated weights; under a budget, λ₀ is zero."""
        coefficients = self.penalties
        if decay := self.settings.weight_decay:
            squares = self.gated_network.sum_gated_weights(torch.square).to(self.logits.device)
            coefficients = coefficients + decay / 2 * squares
        return (coefficients * self.compute_open_probability()).sum()

    def _stretch_and_clamp(self, concrete: Tensor) -> Tensor:
        gamma, zeta = self.settings.gamma, self.settings.zeta
        return (concrete * (zeta - gamma) + gamma).clamp(0, 1)


class VidGates(L0Gates):
    """Hard-concrete gates trained on the information bound between student and teacher."""

    uses_information_bound = True

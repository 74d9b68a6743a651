"""The base class of the gate methods, and the two kinds of sparsity target that close gates."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from compressor.core.settings import Settings
from compressor.gates.adam import AdamMoments
from compressor.gates.regression import PendingUpdates, RunningRegression
from compressor.graph.network import NodeValues
from compressor.tasks.outcome import BatchOutcome
from exporters.signature import Inputs

LOGIT_RANGE = 20
"""The distance that a logit can move in one round, regardless of the round's step count."""
MAX_LEARNING_RATE = 1.0
HISTORY_LENGTH = 10


@dataclass(frozen=True)
class BudgetConstraint:
    """An upper limit on the expected cost, enforced by a controlled Lagrange multiplier."""

    cost: Callable[[Tensor], Tensor]
    """Maps the open probabilities, of shape [gates], to the scalar expected cost."""
    limit: float
    keep_margins: Tensor
    """Shape [gates]; positive for the gates that the importance scores alone would keep."""

    @classmethod
    def from_marginal_costs(cls, marginal_costs: Tensor) -> "BudgetConstraint":
        """Build a linear constraint, for a worker that samples gates but does not update them."""
        return cls(marginal_costs.dot, 1.0, torch.zeros_like(marginal_costs))

    def compute_marginal_costs(self) -> Tensor:
        """Return the cost saved by closing each gate while all others are open; shape [gates]."""
        all_open = torch.ones(len(self.keep_margins), requires_grad=True)
        return torch.autograd.grad(self.cost(all_open), all_open)[0]


@dataclass(frozen=True)
class FixedPenalty:
    """A constant penalty coefficient λ, as in the papers. The final size is not controlled."""

    lambdas: Tensor
    """Shape [gates]."""
    layer_indices: Tensor
    """The layer index of each gate; shape [gates]."""


type SparsityTarget = BudgetConstraint | FixedPenalty


@dataclass(frozen=True)
class GatesSnapshot:
    """The state that `Gates.step` changes. The fields are documented in `Gates`."""

    logits: Tensor
    moments: AdamMoments | None
    progress: float
    accumulated_lag: float
    loss_gradient_norm: float
    history: list[list[float]]
    critic: RunningRegression | None = None


class Gates(ABC):
    """The gates of one round. Calling them runs the network with a new sample.

    Attributes:
        logits: one learned value for each gate; shape [gates].
        progress: the completed fraction of the round.
        accumulated_lag: the integral term of the multiplier's controller.
        loss_gradient_norm: the moving average of the L1 norm of the loss's gradient.
    """

    INITIAL_LOGIT: float
    """Used under a `FixedPenalty`, which has no keep margins."""
    uses_information_bound = False
    """Whether the information bound replaces the task loss while these gates train."""

    def __init__(self, gated_network: Any, target: SparsityTarget, settings: Settings) -> None:
        self.gated_network, self.target, self.settings = gated_network, target, settings.gates
        if isinstance(target, BudgetConstraint):
            # All gates start open, as the weights expect; a low margin is closer to closing.
            self.logits = (1 + F.softplus(2 + 6 * target.keep_margins)).float()
            self.initial_cost = float(target.cost(self.compute_open_probability()))
        else:
            self.logits = torch.full([gated_network.gate_count], self.INITIAL_LOGIT)
        self.optimizer = self._create_optimizer()
        if isinstance(target, BudgetConstraint):
            # Gradients grow with a gate's cost, so those of branches are scaled down to match ε.
            marginal_costs = target.compute_marginal_costs()
            self.relative_costs = (marginal_costs / marginal_costs.mean()).clamp_min(1)
        self.progress = 0.0
        self.accumulated_lag, self.loss_gradient_norm = torch.zeros(()), torch.zeros(())
        self._history: list[tuple[float, Tensor]] = []

    @property
    def history(self) -> list[list[float]]:
        """Rows of [progress, fraction of gates closed, fraction fully open]."""
        rows = ([progress, *fractions.cpu().tolist()] for progress, fractions in self._history)
        return [[round(value, 4) for value in row] for row in rows]

    def move_to(self, device: str) -> None:
        """Move the logits and all other tensor attributes. Steps on `device` then copy nothing."""
        moments = AdamMoments.read_from(self.optimizer, self.logits)
        for name, value in vars(self).items():
            if isinstance(value, Tensor):
                setattr(self, name, value.detach().to(device))
        self.optimizer = self._create_optimizer()
        if moments:
            moments.write_to(self.optimizer, self.logits)

    @abstractmethod
    def __call__(self, inputs: Inputs, recorded_values: NodeValues | None = None) -> Any: ...

    @abstractmethod
    def compute_open_probability(self) -> Tensor:
        """Return P(z > 0) for each gate, differentiable in `logits`; shape [gates]."""

    @abstractmethod
    def compute_test_gates(self) -> Tensor:
        """Return the deterministic gate values in [0, 1]; shape [gates]."""

    @abstractmethod
    def compute_method_loss(self, outcome: BatchOutcome, updates: PendingUpdates) -> Tensor:
        """Return the method's term of the most recent batch's loss, and append to `updates`."""

    def step(self, progress: float, cost_gradient: Tensor | None = None) -> None:
        """Update `logits` from their gradient, after the backward pass.

        Args:
            progress: the completed fraction of the round.
            cost_gradient: the gradient of the expected cost, if the caller has computed it.
        """
        increment, self.progress = max(progress - self.progress, 0), progress
        if isinstance(self.target, BudgetConstraint):
            self._add_constraint_gradient(self.target, increment, cost_gradient)
        self.optimizer.param_groups[0]["lr"] = self._compute_learning_rate(increment)
        self.optimizer.step()
        self.optimizer.zero_grad()
        if progress >= len(self._history) / HISTORY_LENGTH:
            z = self.compute_test_gates()
            self._history.append((progress, torch.stack([z == 0, z > 0.95]).float().mean(1)))

    def create_snapshot(self) -> GatesSnapshot:
        return GatesSnapshot(
            self.logits.detach(),
            AdamMoments.read_from(self.optimizer, self.logits),
            self.progress,
            float(self.accumulated_lag),
            float(self.loss_gradient_norm),
            self.history,
        )

    def restore(self, snapshot: GatesSnapshot) -> None:
        self.logits.detach().copy_(snapshot.logits)
        if snapshot.moments:
            snapshot.moments.write_to(self.optimizer, self.logits)
        self.progress = snapshot.progress
        self._history = [(row[0], torch.tensor(row[1:])) for row in snapshot.history]
        self.accumulated_lag.fill_(snapshot.accumulated_lag)
        self.loss_gradient_norm.fill_(snapshot.loss_gradient_norm)

    def _create_optimizer(self) -> torch.optim.Adam:
        # A large ε keeps Adam from amplifying the vanishing gradient of a saturated gate.
        eps = (
            1 / self.gated_network.gate_count if isinstance(self.target, BudgetConstraint) else 1e-8
        )
        parameters = [self.logits.requires_grad_()]
        return torch.optim.Adam(parameters, betas=(0.9, 0.99), eps=eps, fused=True)

    def _compute_learning_rate(self, increment: float) -> float:
        """With the square root, gradient noise moves a logit by about 1 in a long round."""
        return min(max(math.sqrt(increment), LOGIT_RANGE * increment), MAX_LEARNING_RATE)

    def _add_constraint_gradient(
        self, budget: BudgetConstraint, increment: float, cost_gradient: Tensor | None
    ) -> None:
        """Add multiplier × ∇cost to the gradient of `logits`, and normalize the sum.

        The multiplier is relative to the norm of the loss's gradient, so it is independent of
        the loss's scale. A PI controller sets its logarithm from the lag of the expected cost
        behind a geometric schedule, which reaches `budget.limit` at 80% of the round.
        """
        expected_cost = budget.cost(self.compute_open_probability())
        if cost_gradient is None:
            (cost_gradient,) = torch.autograd.grad(expected_cost, self.logits)
        assert self.logits.grad is not None

        norm, average = self.logits.grad.abs().sum(), self.loss_gradient_norm
        self.loss_gradient_norm = torch.where(average > 0, average.lerp(norm, 0.1), norm)
        initial_excess = max(math.log(self.initial_cost / budget.limit), 0.01)
        excess = (expected_cost.detach() / budget.limit).float().clamp_min(1e-9).log()
        lag = (excess / initial_excess - max(1 - self.progress / 0.8, 0)).clamp(-1, 1)
        self.accumulated_lag += lag * increment
        gain = (4 * lag + 10 * self.accumulated_lag).exp()
        self.logits.grad /= self.loss_gradient_norm + 1e-30
        self.logits.grad += gain * cost_gradient / (cost_gradient.abs().sum() + 1e-30)
        self.logits.grad /= self.relative_costs

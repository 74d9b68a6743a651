"""The state of a search, which checkpoints store, and the gates that a search returns.

A checkpoint can be saved before any training step. A strategy therefore assigns everything that
it needs to continue to its state before it starts a training phase.
"""

from dataclasses import dataclass, field
from typing import Any, Self

import torch
from torch import Tensor

from compressor.analysis.units import Analysis
from compressor.graph.network import Network
from compressor.training.importance import ImportanceStatistics, InputMoments


@dataclass(frozen=True)
class GateRound:
    """The parameters of a gate training phase that is in progress."""

    importance: ImportanceStatistics
    end: float
    """The progress of the training budget at which the phase ends."""


@dataclass(frozen=True)
class RecoveryState:
    """The training after the last cut of one size."""

    baseline: Network
    """The network as it was cut. It is the result if training increases the validation loss."""


@dataclass
class SearchState:
    """The position of a run within its searches, of which there is one for each size."""

    network: Network
    """The network that is being trained."""
    finished_sizes: list[Network] = field(default_factory=list)
    strategy_state: Any = None
    """From `SearchStrategy.create_state` until the strategy returns its gates; otherwise None."""
    recovery: RecoveryState | None = None
    """From the last cut until the size is finished; otherwise None."""


@dataclass(frozen=True)
class LearnedGates:
    """The result of gate training, before the cut."""

    analysis: Analysis
    z: Tensor
    """The test-time gate values, of shape (units,)."""
    is_open: Tensor
    """The units that remain after projection onto the budget, of shape (units,)."""
    moments: dict[str, InputMoments] | None = None
    """The input moments for the refit. They are estimated at the cut if they are None."""

    @classmethod
    def create_open(cls, analysis: Analysis) -> Self:
        """Return gates that leave the network unchanged."""
        z = torch.ones(analysis.unit_count)
        return cls(analysis, z, z > 0, {})

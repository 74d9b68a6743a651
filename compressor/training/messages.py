"""The messages that the leader process broadcasts to the workers."""

from dataclasses import dataclass

from torch import Tensor

from compressor.gates.base import FixedPenalty
from compressor.training.precision import Precision


@dataclass(frozen=True)
class StartTraining:
    """Create a trainer whose batch stream starts at `window`."""

    precision: Precision
    window: int


@dataclass(frozen=True)
class StartPhase:
    """Replace the network, and create gates if a penalty or marginal costs are given."""

    encoded_state: object
    """The network and the distiller's snapshot, encoded because fx graphs do not pickle."""
    penalty: FixedPenalty | None = None
    marginal_costs: Tensor | None = None


@dataclass(frozen=True)
class RunStep:
    """Contribute the gradients of one batch."""

    augmentation_intensity: float


@dataclass(frozen=True)
class ReturnResult:
    encoded_result: object


@dataclass(frozen=True)
class RaiseError:
    error: BaseException


type Message = StartTraining | StartPhase | RunStep | ReturnResult | RaiseError

"""Why a channel cannot be removed."""

from dataclasses import dataclass
from enum import Enum, auto


class FrozenCause(Enum):
    MODEL_INPUT = auto()
    MODEL_OUTPUT = auto()
    KEEP_PATTERN = auto()
    UNSUPPORTED_OPERATOR = auto()
    """The operator has no rule, or its rule does not cover these arguments."""
    RULE_ERROR = auto()
    """The operator's rule raised an unexpected exception or returned an invalid layout."""
    OPERATOR_CONSTRAINT = auto()
    """The operator's result depends on the size of the axis or the order of its positions."""
    NO_CONSUMER = auto()


@dataclass(frozen=True)
class FrozenReason:
    cause: FrozenCause
    description: str
    """The text for `inspect` and the report. Program logic uses `cause`."""


MODEL_INPUT = FrozenReason(FrozenCause.MODEL_INPUT, "it is an input of the model")
MODEL_OUTPUT = FrozenReason(FrozenCause.MODEL_OUTPUT, "it is an output of the model")
KEEP_PATTERN = FrozenReason(FrozenCause.KEEP_PATTERN, "it matches --keep")
NO_CONSUMER = FrozenReason(FrozenCause.NO_CONSUMER, "no layer consumes it")
SINGLE_CHANNEL = FrozenReason(FrozenCause.OPERATOR_CONSTRAINT, "it has one channel")
OTHER_FACTOR_PRUNED = FrozenReason(
    FrozenCause.OPERATOR_CONSTRAINT, "another axis of the same reshape is cut instead"
)

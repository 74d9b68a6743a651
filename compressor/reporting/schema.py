"""The parts of report.json that decide the exit status. The keys are a public format."""

from typing import Any, NotRequired, TypedDict

REPORT_FORMAT = 2

type Report = dict[str, Any]


class ClassResult(TypedDict):
    """One class's recall, in points."""

    name: str
    examples: int
    dense: float
    value: float


class ScoreResult(TypedDict):
    """One file's score on one split. The middle keys are the fields of `Accuracy`."""

    metric: str
    examples: int
    value: float
    interval: tuple[float, float]
    drop: float
    drop_interval: tuple[float, float]
    drop_bound: float
    classes_lost: list[ClassResult]


class GoalResult(TypedDict):
    name: str
    """The option that states the goal, such as `speedup` or `max_drop`."""
    asked: float
    reached: float
    met: bool
    is_predicted: bool
    """Whether `reached` is predicted from a latency table, and not measured."""
    confidence: NotRequired[float]
    """For `max_drop`, the one-sided confidence of the bound `reached`."""
    obstacle: NotRequired[str]
    """Why the goal was missed."""

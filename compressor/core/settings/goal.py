"""Options that define the goal of a run."""

import math
from dataclasses import dataclass
from typing import Any

from compressor.core.settings.declaration import (
    FRACTION,
    POSITIVE,
    SettingsSection,
    declare_option,
    parse_non_negative,
)
from exporters.errors import InputError

DEFAULT_MAX_DROP = 1.0
MAX_DROP_CONFIDENCE, DEFAULT_GOAL_CONFIDENCE = 0.95, 0.75
SIZE_GOALS = ("speedup", "macs", "params", "penalty")


def _parse_speedups(value: Any) -> float | tuple[float, ...]:
    parts = value.split(",") if isinstance(value, str) else value
    try:
        numbers = list(map(float, parts if isinstance(parts, list | tuple) else [parts]))
    except (TypeError, ValueError):
        numbers = []
    if not numbers or not all(1 < x < math.inf for x in numbers) or numbers != sorted(set(numbers)):
        raise InputError(
            f"--speedup must be above 1, like 2.5, or ascending, like 2,4,8; not {value}"
        )
    return numbers[0] if len(numbers) == 1 else tuple(numbers)


@dataclass(frozen=True, kw_only=True)
class GoalSettings(SettingsSection):
    speedup: Any = declare_option(
        None, str, "X[,Y...]", "Goal: X times as fast in onnxruntime.", parse=_parse_speedups
    )
    macs: float | None = declare_option(
        None, float, "FRACTION", "Goal: keep this fraction of the MACs.", valid=FRACTION
    )
    params: float | None = declare_option(
        None, float, "FRACTION", "Goal: keep this fraction of the weights.", valid=FRACTION
    )
    max_drop: float | None = declare_option(
        None, float, "POINTS", "Goal: the largest score drop. [1 if no goal]", valid=POSITIVE
    )
    penalty: float | None = declare_option(
        None, float, "LAMBDA", "A fixed penalty weight in place of a goal.", valid=POSITIVE
    )
    layer_penalty: tuple[str, ...] = declare_option(
        (), str, "PATTERN=LAMBDA", "The weight for some layers. Repeatable."
    )

    def validate(self) -> None:
        for text in self.layer_penalty:
            parse_layer_penalty(text)
        if sum(getattr(self, name) is not None for name in SIZE_GOALS) > 1:
            raise InputError("give only one of --speedup, --macs, --params and --penalty")
        if self.layer_penalty and not self.penalty:
            raise InputError("--layer-penalty needs --penalty for the other layers")

    @property
    def speedups(self) -> list[float]:
        """The requested speed-ups in ascending order; empty for any other goal."""
        if isinstance(self.speedup, tuple):
            return list(self.speedup)
        return [self.speedup] if self.speedup else []

    @property
    def primary(self) -> tuple[str, float]:
        """The name and value of the option that determines the model's size.

        With a size goal, `max_drop` is only evaluated on the result.
        """
        if self.speedup:
            return "speedup", self.speedups[-1]
        given = [(name, value) for name in SIZE_GOALS if (value := getattr(self, name))]
        return given[0] if given else ("max_drop", self.max_drop or DEFAULT_MAX_DROP)

    @property
    def allowed_drop(self) -> float | None:
        """The accuracy limit in points, including the default of a run without a goal."""
        name, value = self.primary
        return value if name == "max_drop" else self.max_drop

    @property
    def confidence(self) -> float:
        """The one-sided confidence at which the drop must be within `allowed_drop`.

        At 95%, the margin of error of a thousand validation examples uses the whole default point.
        """
        return MAX_DROP_CONFIDENCE if self.max_drop else DEFAULT_GOAL_CONFIDENCE


def parse_layer_penalty(text: str) -> tuple[str, float]:
    """Split `PATTERN=LAMBDA` into the layer pattern and LAMBDA."""
    pattern, _, value = text.rpartition("=")
    return pattern.strip(), parse_non_negative(value, f"--layer-penalty {text}")

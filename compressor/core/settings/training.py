"""Options of the training budget and the distillation loss."""

from dataclasses import dataclass

from compressor.core.settings.declaration import (
    POSITIVE,
    SettingsSection,
    ValidRange,
    declare_choice,
    declare_flag,
    declare_option,
    parse_non_negative,
)
from exporters.errors import InputError

DEFAULT_SECONDS = 300.0
SECONDS_PER_UNIT = {"s": 1, "m": 60, "h": 3600}


def _parse_duration(duration: float | str) -> float:
    """Convert a number of seconds, or text such as `90s`, `5m` or `2h`, to seconds."""
    text = str(duration).strip().lower()
    unit = SECONDS_PER_UNIT.get(text[-1:])
    try:
        return float(text[:-1]) * unit if unit else float(text)
    except ValueError:
        raise InputError(f"--time takes a duration like 90s, 5m or 2h, not {duration!r}") from None


def _validate_duration(duration: float | str) -> float | str:
    POSITIVE.validate("--time", _parse_duration(duration))
    return duration


@dataclass(frozen=True, kw_only=True)
class TrainingSettings(SettingsSection):
    time: float | str | None = declare_option(
        None, str, "TIME", "Training budget: 90s, 5m, 2h. [300s]", parse=_validate_duration
    )
    epochs: float | None = declare_option(
        None, float, "N", "Passes over the data, in place of --time.", valid=POSITIVE
    )
    seed: int = declare_option(
        0,
        int,
        "N",
        "Seed of every random choice.",
        valid=ValidRange(-(2**63) - 1, 2**64, "must fit in 64 bits"),
    )
    train_batch: int | None = declare_option(
        None, int, "N", "Examples per step and process. [32 or 64]", valid=POSITIVE
    )
    distill: str | None = declare_choice(None, "vid mse logits none", "The recovery loss. [vid]")
    pair: tuple[str, ...] = declare_option(
        (), str, "STUDENT[=TEACHER][:W]", "Layers to distill. Repeatable."
    )
    from_scratch: bool = declare_flag(
        False, "The weights are untrained: learn them from the labels."
    )

    def validate(self) -> None:
        for text in self.pair:
            parse_pair(text)
        if self.time and self.epochs:
            raise InputError("give --time or --epochs, not both")

    @property
    def seconds(self) -> float:
        return DEFAULT_SECONDS if self.time is None else _parse_duration(self.time)


def parse_pair(text: str) -> tuple[str, str, float]:
    """Split `STUDENT[=TEACHER][:WEIGHT]` into the two layer patterns and the weight."""
    layers, _, weight = text.partition(":")
    student, _, teacher = layers.partition("=")
    number = parse_non_negative(weight or "1", f"--pair {text}")
    return student.strip(), (teacher or student).strip(), number

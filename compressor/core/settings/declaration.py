"""Declare an option as a dataclass field, with its type, valid range and help text."""

import math
import os
from collections.abc import Callable
from dataclasses import Field, dataclass, field, fields
from numbers import Integral, Real
from typing import Any

from exporters.errors import InputError


@dataclass(frozen=True)
class ValidRange:
    """An open interval, and the text that states it in an error message."""

    low: float
    high: float
    requirement: str

    def validate(self, flag: str, value: float) -> None:
        if not self.low < value < self.high:
            raise InputError(f"{flag} {self.requirement}, not {value}")


POSITIVE = ValidRange(0, math.inf, "must be positive")
FRACTION = ValidRange(0, 1, "is the fraction kept, between 0 and 1")


@dataclass(frozen=True, kw_only=True)
class SettingsSection:
    """The options of one concern. Construction converts and validates each value."""

    def __post_init__(self) -> None:
        for option in fields(self):
            object.__setattr__(
                self, option.name, _convert_value(option, getattr(self, option.name))
            )
        self.validate()

    def validate(self) -> None:
        """Raise `InputError` if options of this section conflict."""


def declare_option(
    default: Any,
    value_type: type | list[str],
    metavar: str | None,
    help: str,
    valid: ValidRange | None = None,
    parse: Callable[[Any], Any] | None = None,
) -> Any:
    """A `default` of `()` makes the option repeatable. `parse` replaces the type check."""
    declaration = {"type": value_type, "metavar": metavar, "help": help}
    return field(default=default, metadata=declaration | {"valid": valid, "parse": parse})


def declare_choice(default: str | None, choices: str, help: str) -> Any:
    """`choices` lists the valid values, separated by spaces."""
    return declare_option(default, choices.split(), None, help)


def declare_flag(default: bool | None, help: str) -> Any:
    return declare_option(default, bool, "", help)


def format_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def parse_non_negative(text: str, option: str) -> float:
    """Parse the number at the end of `option`, which is quoted in the error message."""
    try:
        if 0 <= float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise InputError(f"{option} must end in a number of at least 0")


def _convert_value(option: Field[Any], value: Any) -> Any:
    """Convert `value` to the declared type: TOML files and Python callers can pass any type."""
    value_type, flag = option.metadata["type"], format_flag(option.name)
    if value is None and option.default is None:
        return None
    if parse := option.metadata["parse"]:
        return parse(value)
    value = os.fspath(value) if isinstance(value, os.PathLike) else value
    if isinstance(value_type, list):
        if value not in value_type:
            raise InputError(f"{flag} is one of {', '.join(value_type)}, not {value!r}")
        return value
    is_repeatable = option.default == ()
    items = tuple(value) if is_repeatable and isinstance(value, list | tuple) else (value,)
    accepted = {float: Real, int: Integral}.get(value_type, value_type)
    for item in items:
        if not isinstance(item, accepted) or isinstance(item, bool) != (value_type is bool):
            raise InputError(f"{flag} takes a value of type {value_type.__name__}, not {value!r}")
        if valid := option.metadata["valid"]:
            valid.validate(flag, item)
    return items if is_repeatable else value_type(value)

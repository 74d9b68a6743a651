"""Options that describe the data and its labels."""

from collections import Counter
from dataclasses import dataclass

from compressor.core.settings.declaration import (
    POSITIVE,
    SettingsSection,
    declare_choice,
    declare_flag,
    declare_option,
)
from compressor.core.task_registry import TASKS, require_task_name
from exporters.errors import InputError


@dataclass(frozen=True, kw_only=True)
class DataSettings(SettingsSection):
    task: str | None = declare_option(
        None, list(TASKS), None, "[from the labels]", parse=require_task_name
    )
    column: tuple[str, ...] = declare_option(
        (), str, "NAME", "An input column or array. Repeatable."
    )
    label_column: str | None = declare_option(
        None, str, "NAME", "The column or array of labels, or none."
    )
    ignore_column: tuple[str, ...] = declare_option(
        (), str, "NAME", "A column or array to leave unused. Repeatable."
    )
    header: bool | None = declare_flag(
        None, "Whether a CSV or TSV file has a header row. Without one, columns are 0, 1, ..."
    )
    class_name: tuple[str, ...] = declare_option(
        (), str, "NAME", "The class of each model output, in order. Repeatable."
    )
    image_size: int | None = declare_option(
        None, int, "N", "Resize and crop images to this side.", valid=POSITIVE
    )
    mean: tuple[float, ...] = declare_option(
        (), float, "X", "Normalization mean for pixels in [0, 1]. Once, or once per channel."
    )
    std: tuple[float, ...] = declare_option(
        (), float, "X", "Normalization standard deviation, as for --mean.", valid=POSITIVE
    )
    allow_chance: bool = declare_flag(False, "Continue even if the dense model scores near chance.")
    classes: str | None = declare_choice(
        None, "present all", "If the data lacks some of the model's classes: remove or keep them."
    )

    def validate(self) -> None:
        selected = [*self.column, *self.ignore_column, *filter(None, [self.label_column])]
        for options, names in (
            ("--column, --ignore-column and --label-column", selected),
            ("--class-name", self.class_name),
        ):
            if repeated := [name for name, count in Counter(names).items() if count > 1]:
                raise InputError(f"{repeated[0]!r} is given more than once in {options}")

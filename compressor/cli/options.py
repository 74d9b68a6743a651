"""The click options of the commands, derived from the declarations in `core.settings`."""

from collections.abc import Callable
from dataclasses import Field, fields
from pathlib import Path
from typing import Any

import click

from compressor.core.settings import OPTIONS
from compressor.core.settings.data import DataSettings
from compressor.core.settings.declaration import format_flag

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]

TIMING_OPTIONS = ("batch", "threads", "length", "provider")
READER_OPTIONS = tuple(
    option.name for option in fields(DataSettings) if option.name not in ("allow_chance", "classes")
)
"""The data options of the commands that do not train."""


def combine_decorators(*decorators: Decorator) -> Decorator:
    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return decorate


def add_setting_options(*names: str) -> Decorator:
    """Add the settings with `names` as options, in the order of their declarations."""
    return combine_decorators(*(_create_option(OPTIONS[name]) for name in OPTIONS if name in names))


def _create_option(setting: Field[Any]) -> Decorator:
    flag, value_type = format_flag(setting.name), setting.metadata["type"]
    has_negation = value_type is bool and setting.default is not False
    return click.option(
        f"{flag}/--no-{flag[2:]}" if has_negation else flag,
        type=click.Choice(value_type) if isinstance(value_type, list) else value_type,
        default=setting.default,
        is_flag=value_type is bool or None,
        multiple=setting.default == (),
        show_default=True,
        metavar=setting.metadata["metavar"],
        help=setting.metadata["help"],
    )


add_data_option = click.option(
    "--data",
    metavar="DATA",
    help="An image directory, a table, an .npz file, mnist or file.py:factory.",
)
add_weights_option = click.option("--weights", metavar="FILE", help="Safetensors, or a state dict.")
add_output_option = click.option(
    "-o", "--out", type=click.Path(file_okay=False, path_type=Path), help="The run directory."
)
add_model_options = combine_decorators(
    click.argument("model"),
    add_weights_option,
    add_data_option,
    click.option("--input-shape", metavar="1,3,224,224", help="In place of --data."),
)
add_job_options = combine_decorators(
    click.argument("model", required=False),
    add_weights_option,
    add_data_option,
    click.option("--val", metavar="DATA", help="Validation data, which guides the search."),
    click.option("--test", metavar="DATA", help="Test data, which is only scored."),
    click.option("--teacher", metavar="MODEL", help="Distill from this, not the dense model."),
    click.option("--teacher-weights", metavar="FILE", help="As --weights, for the teacher."),
    click.option("--config", metavar="FILE.toml", help="Options that the command line overrides."),
    add_output_option,
    add_setting_options(*OPTIONS),
)

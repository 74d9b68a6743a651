"""The values of `--task`. Task modules are imported on first use, so `--help` needs no torch."""

from pkgutil import resolve_name
from typing import Any

from exporters.errors import InputError

TASKS: dict[str, type | str] = {
    "regression": "compressor.tasks.regression:Regression",
    "classification": "compressor.tasks.classification:Classification",
    "segmentation": "compressor.tasks.segmentation:Segmentation",
    "embedding": "compressor.tasks.embedding:Embedding",
    "language-model": "compressor.tasks.language_model:LanguageModel",
}
"""Without `--task`, the last entry whose `matches_sample` returns True is selected."""


def register_task(name: str, task_class: type | str) -> None:
    """Make `name` a valid `--task`. `task_class` is a `Task` subclass, or its `module:Class`."""
    if TASKS.setdefault(name, task_class) != task_class:
        raise ValueError(f"a task named {name!r} is already registered")


def require_task_name(name: Any) -> str:
    """Return `name`, or raise `InputError` if no such task is registered."""
    if not isinstance(name, str) or name not in TASKS:
        raise InputError(f"--task is one of {', '.join(TASKS)}, not {name!r}")
    return name


def load_task_class(name: str) -> Any:
    """Return the `Task` subclass that is registered as `name`."""
    entry = TASKS[require_task_name(name)]
    return resolve_name(entry) if isinstance(entry, str) else entry

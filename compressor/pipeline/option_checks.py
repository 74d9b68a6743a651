"""Refuse options that would have no effect.

Each `find_*` function maps the names of such options to the reason. An option that has its
default value requests nothing, and is accepted.
"""

from collections.abc import Collection, Iterable
from dataclasses import fields
from typing import Any

from compressor.analysis.units import Analysis
from compressor.core.job import Job
from compressor.core.progress import NoticeCallback, ignore_progress
from compressor.core.settings import OPTIONS, Settings
from compressor.core.settings.data import DataSettings
from compressor.core.settings.declaration import format_flag
from compressor.data.reader import list_applicable_options
from exporters.errors import InputError
from exporters.signature import Inputs

ReasonByOption = dict[str, str]

L0_OPTIONS = ("weight_decay", "sampling", "test_gate", "beta", "gamma", "zeta")
FILE_FORMAT_OPTIONS = {option.name for option in fields(DataSettings)} - {
    "task",
    "allow_chance",
    "classes",
}
"""The data options that apply only to some kinds of source."""


def refuse_unused_options(
    reasons: ReasonByOption,
    settings: Settings,
    recorded_options: Collection[str] = (),
    notify: NoticeCallback = ignore_progress,
) -> None:
    """Raise `InputError` for an option in `reasons` that is set in `settings`.

    An option in `recorded_options` only causes a notice: a run's config.toml must repeat the run.
    """
    values = settings.to_options()
    for name, reason in reasons.items():
        if name in values and values[name] == OPTIONS[name].default:
            continue
        message = f"{format_flag(name)} has no effect {reason}"
        if name not in recorded_options:
            raise InputError(message)
        notify(f"The recorded option {message}.")


def find_unused_job_options(job: Job) -> ReasonByOption:
    """Find the options that the job's method, loss and data sources do not read."""
    method, training = job.settings.gates.method, job.settings.training
    reasons = find_unused_data_options(job.splits.values())
    if method == "decore":
        reasons |= dict.fromkeys(L0_OPTIONS, "with --method decore")
    else:
        reasons["baseline"] = "without --method decore"
    if method != "vid" and training.distill in ("logits", "none"):
        reasons["pair"] = f"with --distill {training.distill}, which distills no features"
    if method != "vid" and training.distill == "none" and job.teacher is not None:
        reasons["teacher"] = "with --distill none"
    if training.from_scratch and job.teacher is None:
        reasons["pair"] = "with --from-scratch and no --teacher"
    if job.settings.transforms.unstructured and job.settings.transforms.gate_inputs:
        reasons["gate_inputs"] = "with --unstructured"
    return reasons


def find_unused_data_options(sources: Iterable[Any]) -> ReasonByOption:
    """Find the data options that apply to none of `sources`. A source of None is absent."""
    sources = [source for source in sources if source is not None]
    applicable = set[str]().union(*map(list_applicable_options, sources))
    reason = "on this kind of data" if sources else "without --data"
    return dict.fromkeys(sorted(FILE_FORMAT_OPTIONS - applicable), reason)


def find_unused_model_options(dense: Analysis, settings: Settings) -> ReasonByOption:
    """Find the options that do not apply to the captured model."""
    reasons = find_unused_shape_options(dense.network.example, settings)
    has_flat_inputs = any(map(dense.find_flattened_input_layers, (True, False)))
    if settings.transforms.gate_inputs and not has_flat_inputs:
        reasons["gate_inputs"] = "on a model without a linear layer on input or flattened features"
    return reasons


def find_unused_shape_options(example: Inputs, settings: Settings) -> ReasonByOption:
    """Find the options that do not apply to `example`, the inputs of the captured model."""
    reasons = {}
    if not any(settings.deployment.length in x.shape[1:] for x in example.values()):
        reasons["length"] = "on inputs of a fixed size; --dynamic-size makes the size variable"
    if all(x.ndim <= 2 and x.is_floating_point() for x in example.values()):
        reasons["dynamic_size"] = "on inputs without a spatial or sequence axis"
    return reasons

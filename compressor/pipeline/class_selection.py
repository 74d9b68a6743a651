"""`--classes`: decide what happens to the classes that the training data does not contain."""

from dataclasses import dataclass, replace

import torch

from compressor.core.job import Job
from compressor.core.metadata import ModelMetadata
from compressor.graph.network import Network
from compressor.tasks.absent_classes import measure_class_coverage
from compressor.tasks.categorical import CategoricalTask
from compressor.tasks.class_removal import remove_classes
from compressor.tasks.task import Task, create_task
from compressor.tasks.task_data import TaskData, compute_output_shape
from exporters.errors import InputError
from exporters.signature import name_outputs


@dataclass(frozen=True)
class ClassSelection:
    task: Task
    """The registered task; with `--classes all`, its spec lists the absent classes."""
    kept: list[int] | None = None
    """With `--classes present`: the indices of the outputs that remain, if any are removed."""
    notes: tuple[str, ...] = ()

    @torch.no_grad()
    def restrict_network(self, network: Network, output_index: int) -> Network:
        """Return `network` with only the kept classes in the output at `output_index`."""
        if self.kept is None:
            return network
        name = list(name_outputs(network(**network.example)))[output_index]
        return remove_classes(network, name, self.kept)

    def restrict_metadata(self, metadata: ModelMetadata) -> ModelMetadata:
        """Return `metadata` for the kept classes. Unnamed classes are named by their index."""
        if self.kept is None:
            return metadata
        indices = [metadata.class_indices[i] if metadata.class_indices else i for i in self.kept]
        names = [metadata.labels[i] for i in self.kept] if metadata.labels else map(str, indices)
        return replace(metadata, labels=list(names), class_indices=indices)


def select_classes(
    job: Job,
    network: Network,
    task: Task,
    reads_labels: bool,
    task_data: TaskData,
    metadata: ModelMetadata,
    is_resumed: bool = False,
) -> ClassSelection:
    """Apply `--classes` to the registered `task`, which accepts the labels if `reads_labels`.

    Raises `InputError` if the option is needed but not given, or is given but cannot apply.
    A run that `is_resumed` never needs it: the run may predate the option, and cannot add it.
    """
    choice = job.settings.data.classes
    has_labels = reads_labels and task_data.splits.train.is_labeled
    if not (isinstance(task, CategoricalTask) and task.checks_absent_classes and has_labels):
        if choice:
            raise InputError(f"--classes {choice} needs training data with class labels")
        return ClassSelection(task)
    # With a custom loss, integer labels need not index the output unless the model names classes.
    is_custom = job.loss and not metadata.labels
    if not choice and (is_custom or job.settings.training.from_scratch):
        return ClassSelection(task)

    shape = compute_output_shape(network, task.spec)
    coverage = measure_class_coverage(task_data, task, shape)
    absent, summary = coverage.absent, coverage.describe()
    if not absent:
        return ClassSelection(task)
    prefix = f"{summary.capitalize()}. The other {len(absent)}"
    if choice == "present":
        if len(coverage.present) < 2:
            raise InputError(f"--classes present needs at least 2 classes, but {summary}")
        note = f"{prefix} were removed from both files."
        return ClassSelection(task, coverage.present, (note,))
    if choice == "all":
        note = (
            f"{prefix} were distilled, but their accuracy is not measured. "
            "An adjusted score excludes any gain from predicting them less often."
        )
        spec = replace(task.spec, absent_classes=tuple(absent))
        return ClassSelection(create_task(spec), notes=(note,))
    if not (is_resumed or coverage.is_explained_by_sampling()):
        raise InputError(
            f"{summary}, and training would damage the other {len(absent)}: pass --classes present "
            "to remove them from the model, or --classes all to keep them"
        )
    return ClassSelection(task, notes=(f"{prefix} were not protected; --classes all does that.",))

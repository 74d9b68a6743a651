"""Select the task of a model and its data."""

import torch
from torch import Tensor
from torch.utils._pytree import tree_structure

from compressor.core.job import Job
from compressor.core.metadata import ModelMetadata
from compressor.core.task_registry import TASKS, load_task_class
from compressor.data.splits import Splits
from compressor.graph.network import Network
from compressor.tasks.custom import CustomTask
from compressor.tasks.task import Task, TaskSample, create_task
from compressor.tasks.task_data import LabelTransform
from exporters.errors import InputError
from exporters.signature import name_outputs


def infer_task(sample: TaskSample, name: str | None = None) -> Task:
    """Return the task registered as `name`, or else the last one that matches `sample`."""
    if not sample.output.isfinite().all():
        raise InputError("the loss would be NaN: the dense model's output is not finite")
    if sample.labels is not None and not sample.labels.isfinite().all():
        raise InputError("a label is NaN or infinite")
    matches = (key for key in reversed(TASKS) if load_task_class(key).matches_sample(sample))
    name = name or next(matches)
    return create_task(load_task_class(name).build_spec(name, sample))


@torch.no_grad()
def select_task(
    job: Job, network: Network, splits: Splits, metadata: ModelMetadata, batch_size: int
) -> tuple[Task, bool]:
    """Return the registered task for `network`, and whether that task accepts the labels.

    Raises `InputError` if it does not, unless `job` has its own loss or metric.
    """
    # If the training data is unlabeled, the labels of another split identify the task.
    labeled = (item for item in splits.get_named_splits().items() if item[1].is_labeled)
    split_name, data = next(labeled, ("train", splits.train))
    inputs, labels = next(data.iterate_batches(batch_size, seed=0))
    outputs, is_custom = name_outputs(network(**inputs)), bool(job.loss or job.metric)
    try:
        if not isinstance(labels, Tensor | None):
            raise InputError(f"labels that are a {type(labels).__name__} need loss= or metric=")
        task = infer_task(TaskSample.from_batch(inputs, outputs, labels, metadata), metadata.task)
        shape = outputs[task.spec.output].shape
        prepared = LabelTransform(task, shape, metadata.class_indices, split_name)(inputs, labels)
        task.score_batch(outputs, outputs, prepared)
        return task, prepared is not None or labels is None
    except InputError:
        if not is_custom:
            raise
    return infer_task(TaskSample.from_batch(inputs, outputs, None, metadata), metadata.task), False


@torch.no_grad()
def apply_custom_functions(job: Job, task: Task, reads_labels: bool, network: Network) -> Task:
    """Wrap `task` in a `CustomTask` if `job` has its own loss or metric."""
    if not (job.loss or job.metric):
        return task
    output = network(**network.example)
    return CustomTask(task, reads_labels, job.loss, job.metric, tree_structure(output))

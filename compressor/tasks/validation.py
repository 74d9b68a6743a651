"""Validate the data against the dense model before any training time is spent."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from compressor.data.arrays import ArrayDataset
from compressor.data.columns import TextDataset
from compressor.data.dataset import DataSplit
from compressor.data.images import ImageDataset
from compressor.data.labels import IGNORE_INDEX
from compressor.data.splits import Splits
from compressor.graph.network import Network
from compressor.tasks.categorical import CategoricalTask
from compressor.tasks.task import Task
from compressor.tasks.task_data import LabelTransform, TaskData, compute_output_shape
from exporters.errors import InputError, wrap_input_errors
from exporters.signature import Inputs, name_outputs

MIN_CHANCE_EXAMPLES, MAX_CHANCE_EXAMPLES = 30, 512
MIN_SKILL = 0.05
"""Skill is 0 at the chance level and 1 at a perfect score."""
MIN_FLIP_AGREEMENT = 75
MIN_ARRAY_FLIP_AGREEMENT, MIN_IMAGE_SIDE = 90, 32
"""Stricter, because nothing else shows that an array holds photographs."""
ARRAY_BATCH_SIZE, DATASET_BATCH_SIZE = 1024, 32


@torch.no_grad()
def validate_input_shapes(network: Network, splits: Splits, batch_size: int) -> None:
    """Require that `network` accepts one batch of each split."""
    for split_name, data in splits.get_named_splits().items():
        inputs, _ = next(data.iterate_batches(batch_size, seed=0))
        _require_finite_inputs(inputs, split_name)
        for name, example in network.example.items():
            static = [
                axis for axis in range(example.ndim) if axis not in network.dynamic_axes[name]
            ]
            shape = inputs.get(name, torch.empty(0)).shape
            if len(shape) != example.ndim or any(shape[i] != example.shape[i] for i in static):
                raise InputError(
                    f"{name} has shape {list(shape[1:])} in the {split_name} data, "
                    f"but the model was captured for {list(example.shape[1:])}"
                )
        with wrap_input_errors(f"the model fails on the {split_name} data"):
            network(**{name: x[:4] for name, x in inputs.items()})


def validate_class_names(network: Network, task: Task, class_names: list[str]) -> None:
    """Require one of `class_names` for each output of a classifier, if there are any."""
    shape = compute_output_shape(network, task.spec)
    if isinstance(task, CategoricalTask) and class_names and len(shape) <= 2:
        count = task.count_classes(shape)
        if len(class_names) not in (count, shape[1:].numel()):
            raise InputError(
                f"the data has {len(class_names)} classes, but the model {count}; "
                "give --class-name once for each of its outputs, in their order"
            )


@torch.no_grad()
def validate_labels(network: Network, task_data: TaskData) -> None:
    """Load the labels once, which validates them, and score one batch of each split.

    Training labels that are not in memory are left to be validated as training loads them.
    """
    task = task_data.task
    for name, data in task_data.splits.get_named_splits().items():
        if name != "train" or isinstance(data.dataset, ArrayDataset | ImageDataset | TextDataset):
            is_ignored = set(map(_is_entirely_ignored, iterate_labels(data, name)))
            if is_ignored == {True} and isinstance(task, CategoricalTask):
                raise InputError(
                    f"every label in the {name} data is {IGNORE_INDEX}, the ignored index"
                )
        inputs, labels = next(data.iterate_batches(1))
        outputs = name_outputs(network(**inputs))
        task.score_batch(outputs, outputs, labels)


def iterate_labels(data: DataSplit, split_name: str) -> Iterator[Any]:
    """Yield the prepared labels of `data` in batches, without decoding images or texts."""
    if isinstance(data.dataset, ImageDataset | TextDataset):
        if data.dataset.labels is not None and isinstance(data.transform_labels, LabelTransform):
            yield data.transform_labels.renumber_and_validate(
                torch.as_tensor(data.dataset.labels)[data.rows]
            )
        return
    size = ARRAY_BATCH_SIZE if isinstance(data.dataset, ArrayDataset) else DATASET_BATCH_SIZE
    for inputs, labels in data.iterate_batches(size, seed=0):
        _require_finite_inputs(inputs, split_name)
        yield labels


@torch.no_grad()
def validate_above_chance(
    network: Network, data: DataSplit, split_name: str, task: Task, batch_size: int
) -> None:
    """Raise `InputError` if `network` scores near chance. Stops once it is clearly above."""
    if not task.has_chance_level:
        return
    predictions, targets, count = [], [], 0
    score, chance, skill, standard_error = 0.0, 0.0, 1.0, 0.0
    for inputs, labels in data.iterate_batches(batch_size, seed=0):
        if labels is None or count > MAX_CHANCE_EXAMPLES:
            break
        outputs = name_outputs(network(**inputs))
        targets.append(task.get_targets(outputs, labels).flatten())
        predictions.append(task.predict(outputs).flatten())
        count += len(outputs[task.spec.output])
        comparison = task.compare_with_chance(torch.cat(predictions), torch.cat(targets))
        score, chance = comparison or (1.0, 1.0)
        skill = (score - chance) / (1 - chance) if chance < 1 else 1.0
        standard_error = math.sqrt(max(chance, 0.01) / max(1 - chance, 0.01) / count)
        if skill > MIN_SKILL + 4 * standard_error:
            return
    if count >= MIN_CHANCE_EXAMPLES and skill < max(MIN_SKILL, min(2.5 * standard_error, 0.3)):
        raise InputError(
            f"the dense model scores {100 * score:.1f} on {count} {split_name} examples, where "
            f"chance is {100 * chance:.1f}: the labels or the preprocessing probably do not match "
            f"it, or --task is not {task.spec.name} (--allow-chance skips this check)"
        )


@torch.no_grad()
def is_flip_invariant(network: Network, data: DataSplit, task: Task, batch_size: int) -> bool:
    """Return whether predictions survive a horizontal flip, as for photos but not for digits."""
    is_decoded = isinstance(data.dataset, ImageDataset)
    if not (task.allows_flipping and (is_decoded or _has_image_shape(network.example))):
        return False

    def score_flipped(inputs: Inputs) -> Tensor:
        flipped = name_outputs(network(**{name: x.flip(3) for name, x in inputs.items()}))
        return task.score_batch(flipped, name_outputs(network(**inputs)), None)

    batches = itertools.islice(data.iterate_batches(batch_size, seed=0), 2)
    statistics = torch.cat([score_flipped(inputs) for inputs, _ in batches])
    agreement = task.select_metric(is_labeled=False).compute_value(statistics)
    return agreement > (MIN_FLIP_AGREEMENT if is_decoded else MIN_ARRAY_FLIP_AGREEMENT)


def _has_image_shape(inputs: Inputs) -> bool:
    """Return whether the only input is a float tensor [batch, 3, height, width] of image size."""
    x, *others = inputs.values()
    is_rgb = not others and x.is_floating_point() and x.ndim == 4 and x.shape[1] == 3
    return is_rgb and min(x.shape[2:]) >= MIN_IMAGE_SIDE


def _is_entirely_ignored(labels: Any) -> bool:
    return isinstance(labels, Tensor) and bool((labels.long() == IGNORE_INDEX).all())


def _require_finite_inputs(inputs: Inputs, split_name: str) -> None:
    if not all(x.isfinite().all() for x in inputs.values()):
        raise InputError(f"the loss would be NaN: the {split_name} data holds NaN or infinity")

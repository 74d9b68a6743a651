"""A task together with the data splits whose labels it has prepared."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch
from torch import Tensor

from compressor.data.labels import IGNORE_INDEX
from compressor.data.splits import Splits
from compressor.graph.network import Network
from compressor.tasks.categorical import CategoricalTask
from compressor.tasks.scoring import Scores
from compressor.tasks.task import Task, TaskSpec, create_task
from exporters.errors import InputError
from exporters.signature import Inputs, name_outputs


@dataclass(frozen=True)
class LabelTransform:
    """Prepares and validates each batch's labels as it is loaded, so that no loss has to."""

    task: Task
    output_shape: Sequence[int]
    class_indices: Sequence[int]
    """The label in the data that each output stands for; empty if no output was removed."""
    split_name: str

    def __call__(self, inputs: Inputs, labels: Any) -> Any:
        labels = self.task.prepare_labels(inputs, labels)
        return self.renumber_and_validate(labels) if isinstance(labels, Tensor) else labels

    def renumber_and_validate(self, labels: Tensor) -> Tensor:
        """Return `labels` numbered as the outputs are, or raise `InputError`."""
        try:
            labels = self._renumber_labels(labels) if self.class_indices else labels
            self.task.validate_labels(labels, self.output_shape)
        except InputError as error:
            raise InputError(f"in the {self.split_name} data, {error}") from None
        return labels

    def _renumber_labels(self, labels: Tensor) -> Tensor:
        """Map the original class indices to indices of the remaining outputs."""
        registered = create_task(self.task.spec)
        if not isinstance(registered, CategoricalTask) or not (labels == labels.long()).all():
            return labels
        kept = torch.tensor(self.class_indices)
        indices = registered.decode_labels(labels, self.output_shape)
        is_ignored = indices == IGNORE_INDEX
        if len(removed := indices[~(torch.isin(indices, kept) | is_ignored)]):
            raise InputError(
                f"label {int(removed[0])} is of no class that --classes present keeps: "
                "the training data has no example of it"
            )
        return torch.searchsorted(kept, indices.contiguous()).masked_fill(is_ignored, IGNORE_INDEX)


@dataclass(frozen=True)
class TaskData:
    splits: Splits
    task: Task
    score_cache: dict[tuple[str, str], Scores] = field(default_factory=dict)
    """The scores of ONNX files, by split name and file hash."""

    @classmethod
    def bind(
        cls, splits: Splits, task: Task, network: Network, class_indices: Sequence[int]
    ) -> Self:
        """Install a `LabelTransform` for the output of `network` on each of `splits`."""
        shape = compute_output_shape(network, task.spec)
        bound: dict[str, Any] = {
            name: replace(data, transform_labels=LabelTransform(task, shape, class_indices, name))
            for name, data in splits.get_named_splits().items()
        }
        return cls(replace(splits, **bound), task)


@torch.no_grad()
def compute_output_shape(network: Network, spec: TaskSpec) -> torch.Size:
    """Return the shape of the scored output for the network's example."""
    return name_outputs(network(**network.example))[spec.output].shape

"""One class for each example or token."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from compressor.tasks.categorical import CategoricalTask, has_class_labels
from compressor.tasks.task import Outputs, TaskSample
from exporters.errors import InputError


class Classification(CategoricalTask):
    """Labels are class indices of any dtype, or one-hot rows."""

    allows_flipping = True

    @classmethod
    def matches_sample(cls, sample: TaskSample) -> bool:
        labels, output = sample.labels, sample.output
        if labels is None:
            is_named_logits = sample.output_name == "logits"
            return not sample.has_single_score and (is_named_logits or output.ndim == 2)
        is_wider = sample.has_removed_classes and _has_class_axis(labels, output.shape)
        has_label_per_class = is_wider or labels.shape == output.shape
        return has_class_labels(sample) or (has_label_per_class and _is_one_hot(labels))

    def decode_labels(self, labels: Tensor, output_shape: Sequence[int]) -> Tensor:
        return labels.long().argmax(1) if _has_class_axis(labels, output_shape) else labels.long()

    def validate_labels(self, labels: Tensor, output_shape: Sequence[int]) -> None:
        super().validate_labels(labels, output_shape)
        if _has_class_axis(labels, output_shape) and not _is_one_hot(labels):
            raise InputError(
                f"labels of shape {list(labels.shape[1:])} must be one-hot rows; multi-label data "
                "needs loss= and metric= in Python, and continuous targets --task regression"
            )

    def get_example_classes(self, dense: Outputs, labels: Any) -> Tensor | None:
        classes = self.predict(dense) if labels is None else self.get_targets(dense, labels)
        return classes if classes.ndim == 1 else None


def _has_class_axis(labels: Tensor, output_shape: Sequence[int]) -> bool:
    return labels.ndim == len(output_shape) == 2 and labels.shape[1] >= output_shape[1] > 1


def _is_one_hot(labels: Tensor) -> bool:
    if labels.ndim != 2 or labels.shape[1] < 2:
        return False
    return bool(((labels == 0) | (labels == 1)).all() and (labels.sum(1) == 1).all())

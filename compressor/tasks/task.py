"""The `Task` interface: how to train on a model's outputs, and how to score them."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from compressor.core.metadata import ModelMetadata
from compressor.core.task_registry import load_task_class
from exporters.accuracy import FULL_SCALE, Metric
from exporters.errors import InputError
from exporters.signature import Inputs

Outputs = dict[str, Tensor]


@dataclass(frozen=True)
class TaskSpec:
    """Everything that a run stores about its task."""

    name: str
    """The key in the task registry."""
    output: str
    """The name of the output that the labels and the metric refer to."""
    is_probability: bool = False
    """Whether that output has passed through a softmax or a sigmoid."""
    variance: float = 1.0
    """The variance of one batch of targets, which normalizes a regression loss."""
    absent_classes: tuple[int, ...] = ()
    """With `--classes all`: the classes that the label loss must not train against."""

    def to_record(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "output": self.output,
            "is_probability": self.is_probability,
            "variance": self.variance,
            "absent_classes": list(self.absent_classes),
        }

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> Self:
        return cls(
            record["name"],
            record["output"],
            record["is_probability"],
            record["variance"],
            tuple(record["absent_classes"]),
        )


@dataclass(frozen=True)
class TaskSample:
    """One batch with the dense model's outputs, from which the task is inferred."""

    inputs: Inputs
    outputs: Outputs
    labels: Tensor | None
    class_name_count: int = 0
    """The number of class names that the model declares."""
    has_removed_classes: bool = False
    """After `--classes present`, the labels still refer to all of the original model's classes."""

    @classmethod
    def from_batch(
        cls, inputs: Inputs, outputs: Outputs, labels: Tensor | None, metadata: ModelMetadata
    ) -> Self:
        return cls(inputs, outputs, labels, len(metadata.labels), bool(metadata.class_indices))

    @property
    def output_name(self) -> str:
        """`logits`, or else the name of the first float output."""
        names = [name for name, y in self.outputs.items() if y.is_floating_point() and y.numel()]
        if not names:
            raise InputError("the model has no float output to learn from")
        return "logits" if "logits" in names else names[0]

    @property
    def output(self) -> Tensor:
        return self.outputs[self.output_name]

    @property
    def has_single_score(self) -> bool:
        return has_single_score(self.output.shape)

    @property
    def is_probability(self) -> bool:
        output = self.output
        if not ((output >= 0) & (output <= 1)).all():
            return False
        return self.has_single_score or bool(
            (output.sum(get_class_axis(output.shape)) - 1).abs().max() < 1e-3
        )


class Task(ABC):
    """Interprets a model's outputs and the labels. The defaults suit continuous outputs.

    `outputs` and `dense` map output names to the student's and the dense model's tensors, batch
    first. `labels` is None for unlabeled data; the dense model's predictions then replace them.
    The loss methods run in the training step: they must not copy between host and device.
    """

    has_classes: bool = False
    allows_flipping: bool = False
    """Whether a target stays valid when its image is flipped horizontally."""
    has_chance_level: bool = False
    """Whether `compare_with_chance` is implemented."""
    scoring_batch_size: int = 16
    is_storable: ClassVar[bool] = True
    """Whether `spec` is enough to restore the task in another process."""

    def __init__(self, spec: TaskSpec) -> None:
        self.spec = spec

    @abstractmethod
    def select_metric(self, is_labeled: bool) -> Metric:
        """Return the metric that compares `predict` with `get_targets`."""

    def compute_label_loss(self, outputs: Outputs, labels: Any) -> Tensor:
        """Return the supervised loss of a batch, as a scalar."""
        targets = self.get_targets(outputs, labels).float()
        return F.mse_loss(outputs[self.spec.output].float(), targets) / self.spec.variance

    @classmethod
    def matches_sample(cls, sample: TaskSample) -> bool:
        """Return whether to select this task when neither `--task` nor the model names one."""
        return False

    @classmethod
    def build_spec(cls, name: str, sample: TaskSample) -> TaskSpec:
        return TaskSpec(name, sample.output_name, sample.is_probability)

    def prepare_labels(self, inputs: Inputs, labels: Any) -> Any:
        """Derive a batch's labels from those in the data. Runs on the host when it is loaded."""
        return labels

    def validate_labels(self, labels: Tensor, output_shape: Sequence[int]) -> None:
        """Raise `InputError` for invalid values. `output_shape` is that of any one batch."""
        if not labels.isfinite().all():
            raise InputError("a label is NaN or infinite")

    def predict(self, outputs: Outputs) -> Any:
        """Decode `outputs` into the predictions that the metric takes."""
        return outputs[self.spec.output]

    def get_targets(self, outputs: Outputs, labels: Any) -> Any:
        """Return `labels` in the shape and type of `predict(outputs)`."""
        output = outputs[self.spec.output]
        return reshape_labels(labels, output.shape, output.shape)

    def compute_loss(self, outputs: Outputs, dense: Outputs, labels: Any) -> Tensor:
        """Return the distillation loss of each output in `dense`, plus the label loss."""
        total = outputs[self.spec.output].new_zeros((), dtype=torch.float32)
        for name, target in dense.items():
            if name == self.spec.output:
                total = total + self.compute_distillation_loss(outputs[name], target, labels)
            else:
                total = total + compute_normalized_mse(outputs[name], target)
        return total if labels is None else total + self.compute_label_loss(outputs, labels)

    def compute_distillation_loss(self, output: Tensor, target: Tensor, labels: Any) -> Tensor:
        """Return the distance of the scored `output` from the dense model's, `target`."""
        return compute_normalized_mse(output, target)

    def compute_fisher_loss(self, outputs: Outputs) -> Tensor:
        """Return a random loss whose squared gradient estimates the distillation curvature."""
        total = outputs[self.spec.output].new_zeros((), dtype=torch.float32)
        for name, output in outputs.items():
            if name == self.spec.output:
                total = total + self.project_output(output)
            elif output.is_floating_point() and output.numel():
                total = total + _project_values(output)
        return total

    def project_output(self, output: Tensor) -> Tensor:
        """Return the scored output's term of `compute_fisher_loss`."""
        return _project_values(output)

    def requires_dense_outputs(self, is_labeled: bool) -> bool:
        """Return whether `score_batch` reads its `dense` argument."""
        return not is_labeled

    def score_batch(self, outputs: Outputs, dense: Outputs, labels: Any) -> Tensor:
        """Return the statistics of `select_metric`, [batch, statistic]."""
        expected = self.predict(dense) if labels is None else self.get_targets(outputs, labels)
        metric = self.select_metric(labels is not None)
        return metric.compute_statistics(self.predict(outputs), expected)

    def get_example_classes(self, dense: Outputs, labels: Any) -> Tensor | None:
        """Return each example's class, [batch], if its first statistic is its score."""
        return None

    def compare_with_chance(self, predicted: Tensor, targets: Tensor) -> tuple[float, float] | None:
        """Return the score of flattened predictions and the chance level, where 1 is perfect.

        None means that `targets` are constant, so that no model could exceed chance.
        """
        raise NotImplementedError

    def compute_reward(
        self, outputs: Outputs, dense: Outputs, labels: Any, is_sampled: bool
    ) -> Tensor:
        """Return each example's reward in [0, 1], [batch], on the device of `outputs`.

        With `is_sampled`, a task with classes returns the expected reward of a sampled class.
        """
        labels = None if dense else labels
        metric = self.select_metric(labels is not None)
        scores = metric.reduce_statistics(self.score_batch(outputs, dense, labels))
        return (scores.float() / FULL_SCALE).nan_to_num().clamp(0, 1)


def create_task(spec: TaskSpec) -> Task:
    """Instantiate the task that is registered as `spec.name`."""
    return load_task_class(spec.name)(spec)


def reshape_labels(labels: Tensor, shape: Sequence[int], output_shape: Sequence[int]) -> Tensor:
    """Reshape `labels` to `shape`, from which they may differ only by axes of size 1."""
    if [size for size in labels.shape if size != 1] != [size for size in shape if size != 1]:
        raise InputError(
            f"labels of shape {list(labels.shape[1:])} and type {labels.dtype} do not fit the "
            f"model's output of shape {list(output_shape[1:])}; --task selects another task"
        )
    return labels.reshape(shape)


def get_class_axis(output_shape: Sequence[int]) -> int:
    """Return 1 for image-like outputs, [batch, class, height, width], and otherwise -1."""
    return 1 if len(output_shape) > 3 else -1


def has_single_score(output_shape: Sequence[int]) -> bool:
    return len(output_shape) < 2 or output_shape[get_class_axis(output_shape)] == 1


def compute_variance(values: Tensor) -> Tensor:
    """Return the variance over all elements, bounded away from 0 so that it can divide."""
    return values.float().var(correction=0).clamp_min(1e-6 * values.float().square().mean() + 1e-12)


def compute_normalized_mse(output: Tensor, target: Tensor) -> Tensor:
    return F.mse_loss(output.float(), target) / compute_variance(target)


def sample_signs(like: Tensor) -> Tensor:
    """Return random ±1 values with the shape and device of `like`."""
    return torch.randn(like.shape, device=like.device).sign()


def _project_values(output: Tensor) -> Tensor:
    scale = (compute_variance(output.detach()) * output.shape[1:].numel()).sqrt()
    return (output * sample_signs(output)).sum() / scale

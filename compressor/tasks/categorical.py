"""The base of the tasks that predict a class for each example, token or pixel."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from compressor.data.labels import IGNORE_INDEX
from compressor.tasks.categorical_metrics import (
    AbsentClassAdjustment,
    TopOneAccuracy,
    average_positions,
)
from compressor.tasks.task import (
    Outputs,
    Task,
    TaskSample,
    TaskSpec,
    compute_normalized_mse,
    get_class_axis,
    has_single_score,
    reshape_labels,
    sample_signs,
)
from exporters.accuracy import MeanMetric, Metric
from exporters.errors import InputError

TEMPERATURE = 3.0
EXCLUDED_LOGIT = -1e4
"""Finite, so that a custom loss that multiplies logits by 0 stays finite."""


class CategoricalTask(Task):
    """The scored output holds logits or probabilities; a single score stands for two classes."""

    has_classes = has_chance_level = True
    checks_absent_classes = True
    """Whether the training labels are expected to cover every class."""
    labeled_metric: MeanMetric = TopOneAccuracy("accuracy")
    unlabeled_metric: MeanMetric = TopOneAccuracy("top-1 agreement")

    def __init__(self, spec: TaskSpec) -> None:
        super().__init__(spec)
        self._absent_indices: dict[torch.device, Tensor] = {}

    def count_classes(self, output_shape: Sequence[int]) -> int:
        return 2 if has_single_score(output_shape) else output_shape[get_class_axis(output_shape)]

    def compute_logits(self, output: Tensor) -> Tensor:
        """Return float32 logits with the classes last, [batch, ..., class]."""
        scores = output.float()
        scores = scores[:, None] if scores.ndim == 1 else scores
        scores = scores.movedim(get_class_axis(scores.shape), -1)
        if scores.shape[-1] == 1:
            negative = 1 - scores if self.spec.is_probability else torch.zeros_like(scores)
            scores = torch.cat([negative, scores], -1)
        return scores.clamp_min(1e-12).log() if self.spec.is_probability else scores

    def decode_labels(self, labels: Tensor, output_shape: Sequence[int]) -> Tensor:
        """Return int64 class indices, with `IGNORE_INDEX` at positions that do not count."""
        return labels.long()

    def validate_labels(self, labels: Tensor, output_shape: Sequence[int]) -> None:
        super().validate_labels(labels, output_shape)
        if labels.is_floating_point() and len(fractions := labels[labels != labels.round()]):
            raise InputError(
                f"the float label {float(fractions[0]):g} is no class index; "
                "for continuous targets, pass --task regression"
            )
        indices, count = self.decode_labels(labels, output_shape), self.count_classes(output_shape)
        is_invalid = ((indices < 0) | (indices >= count)) & (indices != IGNORE_INDEX)
        if len(invalid := indices[is_invalid]):
            raise InputError(f"label {int(invalid[0])} is out of range for {count} classes")

    def predict(self, outputs: Outputs) -> Tensor:
        return self.compute_logits(outputs[self.spec.output]).argmax(-1)

    def get_targets(self, outputs: Outputs, labels: Tensor) -> Tensor:
        output_shape = outputs[self.spec.output].shape
        shape = list(output_shape)
        if len(shape) > 1:
            del shape[get_class_axis(shape)]
        return reshape_labels(self.decode_labels(labels, output_shape), shape, output_shape)

    def exclude_absent_classes(self, output: Tensor) -> Tensor:
        """Return `output` with the absent classes at probability 0 and without a gradient."""
        if not self.spec.absent_classes:
            return output
        if has_single_score(output.shape):
            return output * 0  # only one class is present, so the labels carry no information
        if output.device not in self._absent_indices:
            indices = torch.tensor(self.spec.absent_classes, device=output.device)
            self._absent_indices[output.device] = indices
        value = 0.0 if self.spec.is_probability else EXCLUDED_LOGIT
        return output.index_fill(
            get_class_axis(output.shape), self._absent_indices[output.device], value
        )

    def compute_label_loss(self, outputs: Outputs, labels: Tensor) -> Tensor:
        logits = self.compute_logits(self.exclude_absent_classes(outputs[self.spec.output]))
        targets = self.get_targets(outputs, labels)
        total = F.cross_entropy(logits.flatten(0, -2), targets.flatten(), reduction="sum")
        return total / (targets != IGNORE_INDEX).sum().clamp_min(1)

    def compute_distillation_loss(self, output: Tensor, target: Tensor, labels: Any) -> Tensor:
        student, teacher = (self.compute_logits(y) / TEMPERATURE for y in (output, target))
        divergence = teacher.softmax(-1) * (teacher.log_softmax(-1) - student.log_softmax(-1))
        loss = TEMPERATURE**2 * divergence.sum(-1).mean()
        # The divergence ignores improbable classes. Also match the raw scores where these may be
        # absent classes, or where no labels confirm that the output consists of class scores.
        if labels is None or self.spec.absent_classes:
            return loss + compute_normalized_mse(output, target)
        return loss

    def project_output(self, output: Tensor) -> Tensor:
        log_p = (self.compute_logits(output) / TEMPERATURE).log_softmax(-1)
        return (log_p * (log_p.detach() / 2).exp() * sample_signs(log_p)).sum()

    def select_metric(self, is_labeled: bool) -> Metric:
        if is_labeled and self.spec.absent_classes:
            return AbsentClassAdjustment(self.labeled_metric, self.spec.absent_classes)
        return self.labeled_metric if is_labeled else self.unlabeled_metric

    def requires_dense_outputs(self, is_labeled: bool) -> bool:
        return not is_labeled or bool(self.spec.absent_classes)

    def score_batch(self, outputs: Outputs, dense: Outputs, labels: Any) -> Tensor:
        if labels is None or not self.spec.absent_classes:
            return super().score_batch(outputs, dense, labels)
        expected = self.get_targets(outputs, labels), self.predict(dense)
        return self.select_metric(True).compute_statistics(self.predict(outputs), expected)

    def compare_with_chance(self, predicted: Tensor, targets: Tensor) -> tuple[float, float] | None:
        """Chance is the expected accuracy of a random permutation of `predicted`."""
        predicted, targets = predicted[targets != IGNORE_INDEX], targets[targets != IGNORE_INDEX]
        if len(targets.unique()) < 2:
            return None
        target_counts = targets.bincount(minlength=int(predicted.max()) + 1)
        chance = int(target_counts[predicted].sum()) / len(targets) ** 2
        return float((predicted == targets).float().mean()), chance

    def compute_reward(
        self, outputs: Outputs, dense: Outputs, labels: Any, is_sampled: bool
    ) -> Tensor:
        output = outputs[self.spec.output]
        if labels is None:
            targets = self.predict(dense)
        else:
            targets, output = self.get_targets(outputs, labels), self.exclude_absent_classes(output)
        logits = self.compute_logits(output)
        if not is_sampled:
            return self.compute_greedy_reward(logits, targets)
        probabilities = logits.softmax(-1).gather(-1, targets.clamp_min(0)[..., None])[..., 0]
        return average_positions(probabilities, targets != IGNORE_INDEX)

    def compute_greedy_reward(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Return each example's reward for predicting the most probable classes, [batch]."""
        return average_positions(logits.argmax(-1) == targets, targets != IGNORE_INDEX)


def has_class_labels(sample: TaskSample) -> bool:
    """Return whether the labels of `sample` are class indices, whatever their dtype."""
    labels, output = sample.labels, sample.output
    if labels is None:
        return False
    if not sample.has_single_score:
        is_integral = labels.numel() < output.numel() and bool((labels == labels.long()).all())
        return is_integral or not labels.is_floating_point()
    is_binary = bool(((labels == 0) | (labels == 1) | (labels == IGNORE_INDEX)).all())
    if not labels.is_floating_point():
        return is_binary or output.ndim > 3
    if not is_binary or labels.numel() != output.numel():
        return False
    # A regressor may be trained on 0 and 1 too; a sigmoid then moves its output away from them.
    is_counted = labels.flatten() != IGNORE_INDEX
    targets, scores = labels.flatten()[is_counted], output.flatten()[is_counted]
    sigmoid_error, raw_error = F.mse_loss(scores.sigmoid(), targets), F.mse_loss(scores, targets)
    return sample.is_probability or bool(sigmoid_error < raw_error)

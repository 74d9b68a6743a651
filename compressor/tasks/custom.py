"""A loss or a metric that the caller passes to `compress`, on top of a registered task."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import TreeSpec, tree_unflatten

from compressor.tasks.categorical import CategoricalTask
from compressor.tasks.task import Outputs, Task
from exporters.accuracy import MeanMetric, Metric
from exporters.errors import InputError, wrap_input_errors
from exporters.signature import Inputs

type BatchFunction = Callable[[Any, Any], Any]
"""Takes the model's output, in its own structure, and the labels of the batch."""


class CustomMetric(MeanMetric):
    """The caller's function, which is given one example at a time so that scores can be paired."""

    def __init__(self, function: BatchFunction) -> None:
        self.function, self.name = function, getattr(function, "__name__", "metric").strip("<>")

    def score_examples(self, predicted: Any, expected: Any) -> Tensor:
        with wrap_input_errors("the metric failed"):
            return torch.as_tensor(self.function(predicted, expected)).float().mean().reshape(1)


class CustomTask(Task):
    """Distills as `base` does, and replaces its label loss by `loss` and its metric by `metric`.

    `base_reads_labels` is whether `base` accepts the labels. If not, it treats the data as
    unlabeled wherever `loss` or `metric` is None. `output_structure` nests the named outputs.
    """

    is_storable = False

    def __init__(
        self,
        base: Task,
        base_reads_labels: bool,
        loss: BatchFunction | None,
        metric: BatchFunction | None,
        output_structure: TreeSpec,
    ) -> None:
        super().__init__(base.spec)
        self.base, self.base_reads_labels = base, base_reads_labels
        self.loss, self.metric = loss, CustomMetric(metric) if metric else None
        self.output_structure = output_structure
        self.has_classes, self.allows_flipping = base.has_classes, base.allows_flipping
        self.scoring_batch_size = 1 if metric else base.scoring_batch_size

    def prepare_labels(self, inputs: Inputs, labels: Any) -> Any:
        return self.base.prepare_labels(inputs, labels) if self.base_reads_labels else labels

    def validate_labels(self, labels: Tensor, output_shape: Sequence[int]) -> None:
        if self.base_reads_labels and not (self.loss and self.metric):
            self.base.validate_labels(labels, output_shape)

    def compute_distillation_loss(self, output: Tensor, target: Tensor, labels: Any) -> Tensor:
        return self.base.compute_distillation_loss(output, target, labels)

    def project_output(self, output: Tensor) -> Tensor:
        return self.base.project_output(output)

    def compute_label_loss(self, outputs: Outputs, labels: Any) -> Tensor:
        output = outputs[self.spec.output]
        if not self.loss:
            if self.base_reads_labels:
                return self.base.compute_label_loss(outputs, labels)
            return output.new_zeros(())
        if isinstance(self.base, CategoricalTask):
            outputs = outputs | {self.spec.output: self.base.exclude_absent_classes(output)}
        with wrap_input_errors("the loss failed"):
            loss = self.loss(self._restore_structure(outputs), labels)
        if not isinstance(loss, Tensor) or (torch.is_grad_enabled() and not loss.requires_grad):
            raise InputError("the loss must return a tensor that has a gradient")
        return loss.mean()

    def select_metric(self, is_labeled: bool) -> Metric:
        if self.metric and is_labeled:
            return self.metric
        return self.base.select_metric(is_labeled and self.base_reads_labels)

    def requires_dense_outputs(self, is_labeled: bool) -> bool:
        if self.metric and is_labeled:
            return False
        return self.base.requires_dense_outputs(is_labeled and self.base_reads_labels)

    def score_batch(self, outputs: Outputs, dense: Outputs, labels: Any) -> Tensor:
        if self.metric and labels is not None:
            return self.metric.compute_statistics(self._restore_structure(outputs), labels)
        return self.base.score_batch(outputs, dense, labels if self.base_reads_labels else None)

    def compute_reward(
        self, outputs: Outputs, dense: Outputs, labels: Any, is_sampled: bool
    ) -> Tensor:
        """The caller's functions define no reward, so agreement with the dense model is one."""
        if not (dense or self.base_reads_labels):
            raise InputError("--method decore needs a teacher, or labels of a built-in task")
        return self.base.compute_reward(outputs, dense, None if dense else labels, is_sampled)

    def _restore_structure(self, outputs: Outputs) -> Any:
        leaves = [y.float() if y.is_floating_point() else y for y in outputs.values()]
        return tree_unflatten(leaves, self.output_structure)

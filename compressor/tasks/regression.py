"""Continuous targets, scored by R²."""

from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from compressor.tasks.task import Outputs, Task, TaskSample, TaskSpec, compute_variance
from exporters.accuracy import FULL_SCALE, Metric

MAX_TARGET_COLUMNS = 256
"""Wider or higher-rank outputs are centered on one mean, which bounds the statistics' size."""


@dataclass
class RSquared(Metric):
    """100 × (1 − squared error / squared deviation of the targets from their column means).

    Statistics: squared error, squared target, then the count and the sum of each target column.
    """

    fallback_variance: float
    """Replaces the targets' variance if they are constant, as a single example's are."""
    name: str = "R²"

    def compute_statistics(self, predicted: Tensor, expected: Tensor) -> Tensor:
        has_columns = expected.ndim == 2 and expected.shape[1] <= MAX_TARGET_COLUMNS
        shape = (len(expected), -1, expected.shape[1] if has_columns else 1)
        targets = expected.double().reshape(shape)
        errors = (predicted.double().reshape(shape) - targets).square().sum((1, 2))
        sums = targets.sum(1)
        columns = torch.stack([torch.full_like(sums, targets.shape[1]), sums], dim=2).flatten(1)
        return torch.column_stack([errors, targets.square().sum((1, 2)), columns])

    def reduce_statistics(self, totals: Tensor) -> Tensor:
        errors, squares = totals[..., 0], totals[..., 1]
        counts, sums = totals[..., 2::2], totals[..., 3::2]
        deviations = squares - (sums.square() / counts.clamp_min(1)).sum(-1)
        fallback = self.fallback_variance * counts.sum(-1)
        return FULL_SCALE * (1 - errors / deviations.where(deviations > 1e-13 * squares, fallback))


class Regression(Task):
    """Labels have the shape of the output. This is the task if no other one matches."""

    has_chance_level = True

    @classmethod
    def matches_sample(cls, sample: TaskSample) -> bool:
        return True

    @classmethod
    def build_spec(cls, name: str, sample: TaskSample) -> TaskSpec:
        targets = sample.output if sample.labels is None else sample.labels
        return replace(super().build_spec(name, sample), variance=float(compute_variance(targets)))

    def select_metric(self, is_labeled: bool) -> Metric:
        return RSquared(self.spec.variance)

    def compare_with_chance(self, predicted: Tensor, targets: Tensor) -> tuple[float, float] | None:
        """Chance is an R² of 0, the score of predicting the mean."""
        if not (variance := float(targets.double().var(correction=0))):
            return None
        return 1 - float(F.mse_loss(predicted.double(), targets.double())) / variance, 0.0

    def compute_reward(
        self, outputs: Outputs, dense: Outputs, labels: Any, is_sampled: bool
    ) -> Tensor:
        targets = self.predict(dense) if dense else self.get_targets(outputs, labels)
        errors = (self.predict(outputs) - targets).square().reshape(len(targets), -1).mean(1)
        return (1 - errors.float() / self.spec.variance).clamp(0, 1)

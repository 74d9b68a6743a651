"""Metrics of predicted classes."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from compressor.data.labels import IGNORE_INDEX
from exporters.accuracy import FULL_SCALE, Accuracy, MeanMetric, Metric


@dataclass
class TopOneAccuracy(MeanMetric):
    """Each example's percentage of correct positions, without those labeled `IGNORE_INDEX`."""

    name: str
    value_range = (0.0, FULL_SCALE)

    def score_examples(self, predicted: Tensor, expected: Tensor) -> Tensor:
        return FULL_SCALE * average_positions(predicted == expected, expected != IGNORE_INDEX)

    def find_scored_examples(self, expected: Tensor) -> Tensor:
        return (expected != IGNORE_INDEX).reshape(len(expected), -1).any(1)


class AbsentClassAdjustment(Metric):
    """A mean metric, minus the points gained by predicting absent classes less often.

    The data has no example of an absent class, so a model that forgets it would score higher.
    Statistics: the two of `metric`, then the dense model's rate of absent predictions minus the
    model's, in points.
    """

    def __init__(self, metric: MeanMetric, absent_classes: Sequence[int]) -> None:
        self.metric, self.absent_classes = metric, absent_classes
        self.name = f"adjusted {metric.name}"

    def compute_statistics(self, predicted: Tensor, expected: tuple[Tensor, Tensor]) -> Tensor:
        """`expected` holds the targets and the dense model's predictions."""
        targets, dense_predicted = expected
        absent = targets.new_tensor(self.absent_classes)
        change = torch.isin(dense_predicted, absent).double() - torch.isin(predicted, absent).int()
        gain = FULL_SCALE * average_positions(change, targets != IGNORE_INDEX)
        return torch.column_stack([self.metric.compute_statistics(predicted, targets), gain])

    def reduce_statistics(self, totals: Tensor) -> Tensor:
        gain = (totals[..., 2] / totals[..., 1]).clamp_min(0)
        return (self.metric.reduce_statistics(totals) - gain).clamp_min(0)

    def compare(self, before: Tensor, after: Tensor) -> Accuracy:
        # Once the sign of the total gain is known the score is a mean, with closed-form intervals.
        def subtract_gain(statistics: Tensor) -> Tensor:
            gains = statistics[:, 2] * (statistics[:, 2].sum() > 0)
            return torch.stack([statistics[:, 0] - gains, statistics[:, 1]], dim=1)

        return self.metric.compare(subtract_gain(before), subtract_gain(after))


def average_positions(values: Tensor, mask: Tensor) -> Tensor:
    """Average `values` over each example's positions in `mask`: [batch, ...] to [batch]."""
    totals = (values * mask).reshape(len(values), -1).sum(1)
    return totals / mask.reshape(len(values), -1).sum(1).clamp_min(1)

"""Score models on a split, example by example, so that their differences can be paired."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import NormalDist
from typing import Any, Self

import torch
from torch import Tensor

from compressor.data.dataset import DataSplit
from compressor.tasks.task import Outputs, Task
from exporters.accuracy import (
    TWO_SIDED_Z,
    Accuracy,
    Metric,
    compare_paired_scores,
    concatenate_statistics,
    rescale_bound,
)
from exporters.signature import Inputs

CLASS_DROP_FACTOR = 5
"""A single class may lose this many times `--max-drop`."""


@dataclass(frozen=True)
class ClassDrop:
    """One class's recall, in points, before and after compression."""

    index: int
    example_count: int
    before: float
    after: float
    lower_bound: float
    """The least that the class has lost, at 95% confidence for all classes together."""


@dataclass(frozen=True)
class Scores:
    """One model's per-example statistics of `metric`."""

    metric: Metric
    statistics: Tensor
    """[example, statistic]"""
    classes: Tensor | None
    """[example], if the task assigns one class to each example."""

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        classes = [part.classes for part in parts if part.classes is not None]
        statistics = concatenate_statistics(part.statistics for part in parts)
        return cls(parts[0].metric, statistics, torch.cat(classes) if classes else None)

    def __len__(self) -> int:
        return len(self.statistics)

    @property
    def value(self) -> float:
        return self.metric.compute_value(self.statistics)

    def compare(self, baseline: Self) -> Accuracy:
        """Compare with `baseline`, of which these examples may be a prefix."""
        return self.metric.compare(baseline.statistics[: len(self)], self.statistics)

    def list_class_drops(self, baseline: Self) -> list[ClassDrop]:
        """Return the classes that score lower than in `baseline`, the largest drop first."""
        if self.classes is None:
            return []
        indices = self.classes[self.classes >= 0].unique().tolist()
        z = NormalDist().inv_cdf(1 - 0.05 / max(len(indices), 1))  # Bonferroni correction
        drops = []
        for index in indices:
            rows = (self.classes == index).nonzero()[:, 0]
            paired = compare_paired_scores(baseline.statistics[rows, 0], self.statistics[rows, 0])
            if paired.drop > 0:
                standard_error = (paired.drop_interval[1] - paired.drop) / TWO_SIDED_Z
                before, lower_bound = paired.value + paired.drop, paired.drop - z * standard_error
                drops.append(ClassDrop(index, len(rows), before, paired.value, lower_bound))
        return sorted(drops, key=lambda drop: drop.after - drop.before)

    def find_worst_class(self, baseline: Self) -> ClassDrop | None:
        """Return the class whose drop is largest beyond its sampling error."""
        return max(self.list_class_drops(baseline), key=lambda drop: drop.lower_bound, default=None)

    def compute_drop_bound(self, baseline: Self, confidence: float = 0.95) -> float:
        """Return the smallest `--max-drop` that these scores meet; NaN if a score is NaN."""
        accuracy = self.compare(baseline)
        bound = rescale_bound(accuracy.drop, accuracy.drop_bound, confidence)
        worst = self.find_worst_class(baseline)
        return max(bound, worst.lower_bound / CLASS_DROP_FACTOR) if worst else bound


def score_outputs(task: Task, outputs: Outputs, dense: Outputs, labels: Any) -> Scores:
    """Score one batch. A NaN in the scored output makes the score NaN, whatever it decodes to."""
    statistics = task.score_batch(outputs, dense, labels)
    if outputs[task.spec.output].isnan().any():
        statistics = torch.full_like(statistics, math.nan)
    metric = task.select_metric(labels is not None)
    return Scores(metric, statistics, task.get_example_classes(dense, labels))


def score_sessions(
    sessions: Sequence[Callable[[Inputs], Outputs]], data: DataSplit, task: Task
) -> list[Scores]:
    """Score each session on `data`. The first one is the dense model, and names the outputs."""
    batches = []
    for inputs, labels in data.iterate_batches(task.scoring_batch_size):
        results = [session(inputs) for session in sessions]
        renamed = [dict(zip(results[0], result.values(), strict=False)) for result in results]
        batches.append([score_outputs(task, outputs, results[0], labels) for outputs in renamed])
    return [Scores.concatenate(parts) for parts in zip(*batches, strict=True)]

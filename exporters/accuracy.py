"""Metrics, and confidence intervals for a model's score and for its drop against a baseline."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from statistics import NormalDist
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

TWO_SIDED_Z, ONE_SIDED_Z = 1.96, 1.645
"""Normal quantiles for 95% confidence."""
FULL_SCALE = 100.0
RESAMPLE_COUNT = 1000
RESAMPLES_PER_CHUNK = 50

type Interval = tuple[float, float]


@dataclass(frozen=True)
class Accuracy:
    """A score and its drop against a baseline, in points. Field names are report.json keys."""

    examples: int
    value: float
    interval: Interval
    """A 95% interval for `value`."""
    drop: float
    drop_interval: Interval
    """A paired 95% interval for `drop`."""
    drop_bound: float
    """A one-sided 95% upper bound for `drop`. NaN if either score is NaN."""


def rescale_bound(drop: float, drop_bound: float, confidence: float) -> float:
    """Convert `drop_bound`, a one-sided 95% bound for `drop`, to one at `confidence`."""
    quantile = NormalDist().inv_cdf
    return drop + (drop_bound - drop) * (quantile(confidence) / quantile(0.95))


class Metric(ABC):
    """A score in points, where higher is better, computed from additive per-example statistics.

    The score need not be a mean over examples: any function of the summed statistics will do.
    """

    name: str

    @abstractmethod
    def compute_statistics(self, predicted: Any, expected: Any) -> Tensor:
        """Return float64 [batch, statistic]. A batch may omit trailing statistics that are 0."""

    @abstractmethod
    def reduce_statistics(self, totals: Tensor) -> Tensor:
        """Map statistics summed over examples, [..., statistic], to scores of shape [...]."""

    def compute_value(self, statistics: Tensor) -> float:
        """Return the score of the examples in `statistics`, [example, statistic]."""
        return float(self.reduce_statistics(statistics.sum(0)))

    def compare(self, before: Tensor, after: Tensor) -> Accuracy:
        """Compare two models' statistics of the same examples, by a seeded paired bootstrap."""
        count, value = len(after), self.compute_value(after)
        drop = self.compute_value(before) - value
        if count < 2:
            return _compare_single_example(value, drop)
        generator, values, drops = torch.Generator().manual_seed(0), [], []
        for _ in range(RESAMPLE_COUNT // RESAMPLES_PER_CHUNK):
            rows = torch.randint(count, (RESAMPLES_PER_CHUNK, count), generator=generator)
            weights = after.new_zeros(rows.shape).scatter_(1, rows, 1.0, reduce="add")
            values.append(self.reduce_statistics(weights @ after))
            drops.append(self.reduce_statistics(weights @ before) - values[-1])

        def compute_percentile(samples: list[Tensor], z: float) -> float:
            # Plain percentiles are too narrow for small samples, so widen them as a t-test would.
            widened = _approximate_t_quantile(z, count) * math.sqrt(count / (count - 1))
            return float(torch.cat(samples).quantile(NormalDist().cdf(widened)))

        return Accuracy(
            count,
            value,
            (compute_percentile(values, -TWO_SIDED_Z), compute_percentile(values, TWO_SIDED_Z)),
            drop,
            (compute_percentile(drops, -TWO_SIDED_Z), compute_percentile(drops, TWO_SIDED_Z)),
            compute_percentile(drops, ONE_SIDED_Z),
        )


class MeanMetric(Metric):
    """The mean of per-example scores, whose intervals have a closed form."""

    value_range: Interval = (-math.inf, math.inf)

    @abstractmethod
    def score_examples(self, predicted: Any, expected: Any) -> Tensor:
        """Return each example's score in points, [batch]."""

    def find_scored_examples(self, expected: Any) -> Tensor | bool:
        """Return which examples count in the mean: a mask of shape [batch], or True for all."""
        return True

    def compute_statistics(self, predicted: Any, expected: Any) -> Tensor:
        scores = self.score_examples(predicted, expected).double()
        weights = torch.ones_like(scores) * self.find_scored_examples(expected)
        return torch.stack([scores * weights, weights], dim=1)

    def reduce_statistics(self, totals: Tensor) -> Tensor:
        return totals[..., 0] / totals[..., 1]

    def compare(self, before: Tensor, after: Tensor) -> Accuracy:
        is_scored = after[:, 1] != 0
        return compare_paired_scores(before[is_scored, 0], after[is_scored, 0], self.value_range)


def concatenate_statistics(batches: Iterable[Tensor]) -> Tensor:
    """Join [batch, statistic] tensors into [example, statistic], restoring omitted zeros."""
    batches = list(batches)
    width = max(batch.shape[1] for batch in batches)
    return torch.cat([F.pad(batch, (0, width - batch.shape[1])) for batch in batches])


def compare_paired_scores(
    before: Tensor, after: Tensor, value_range: Interval = (-math.inf, math.inf)
) -> Accuracy:
    """Compare two models' per-example scores, both of shape [example].

    Scores that are all 0 or 100 are a proportion and get a Wilson interval. Other scores get a
    t-interval, clipped to `value_range`.
    """
    before, after = before.double(), after.double()
    count, differences = len(after), before - after
    value, drop = float(after.mean()), float(differences.mean())
    if count and _is_binary(before) and _is_binary(after):
        # One pseudo-example lost and one won keep the error above 0 when all pairs agree.
        padded = torch.cat([differences, differences.new_tensor([FULL_SCALE, -FULL_SCALE])])
        two_sided, one_sided, error = TWO_SIDED_Z, ONE_SIDED_Z, _compute_standard_error(padded)
        interval = _compute_wilson_interval(value / FULL_SCALE, count)
    elif count < 2:
        return _compare_single_example(value, drop, value_range)
    else:
        two_sided = _approximate_t_quantile(TWO_SIDED_Z, count)
        one_sided = _approximate_t_quantile(ONE_SIDED_Z, count)
        error = _compute_standard_error(differences)
        interval = _build_interval(value, two_sided * _compute_standard_error(after), value_range)
    drop_interval = _build_interval(drop, two_sided * error)
    return Accuracy(count, value, interval, drop, drop_interval, drop + one_sided * error)


def _compare_single_example(
    value: float, drop: float, value_range: Interval = (-math.inf, math.inf)
) -> Accuracy:
    """One example gives no estimate of variance, so the margins span the whole scale."""
    interval = _build_interval(value, FULL_SCALE, value_range)
    return Accuracy(1, value, interval, drop, _build_interval(drop, FULL_SCALE), drop + FULL_SCALE)


def _is_binary(scores: Tensor) -> bool:
    return bool(((scores == 0) | (scores == FULL_SCALE)).all())


def _compute_wilson_interval(proportion: float, count: int) -> Interval:
    prior = TWO_SIDED_Z**2 / count
    center = (proportion + prior / 2) / (1 + prior)
    margin = math.sqrt(prior * (proportion * (1 - proportion) + prior / 4)) / (1 + prior)
    return _build_interval(FULL_SCALE * center, FULL_SCALE * margin, (0.0, FULL_SCALE))


def _approximate_t_quantile(z: float, count: int) -> float:
    """Cornish-Fisher expansion of the Student quantile that matches `z`, for `count` samples."""
    terms = (
        z,
        (z**3 + z) / 4,
        (5 * z**5 + 16 * z**3 + 3 * z) / 96,
        (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384,
    )
    return sum(term / (count - 1) ** order for order, term in enumerate(terms))


def _compute_standard_error(values: Tensor) -> float:
    return float(values.std()) / math.sqrt(len(values))


def _build_interval(
    center: float, margin: float, limits: Interval = (-math.inf, math.inf)
) -> Interval:
    return max(center - margin, limits[0]), min(center + margin, limits[1])

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from exporters.accuracy import Metric, compare_paired_scores, concatenate_statistics


class Ratio(Metric):
    """A corpus-level metric: 100 × the sum of `predicted` over the sum of `expected`."""

    name = "ratio"

    def compute_statistics(self, predicted, expected):
        return torch.stack([predicted, expected], dim=1).double()

    def reduce_statistics(self, totals):
        return 100 * totals[..., 0] / totals[..., 1]


def test_drop_is_paired():
    scores = torch.arange(100.0)
    accuracy = compare_paired_scores(scores, scores - 2)
    assert (accuracy.value, accuracy.drop, accuracy.drop_interval) == (47.5, 2, (2, 2))


@pytest.mark.parametrize(
    ("correct", "count", "expected"),
    [(6, 6, (60.97, 100)), (0, 6, (0, 39.03)), (50, 100, (40.38, 59.62)), (1, 1, (20.65, 100))],
)
def test_proportion_has_wilson_interval(correct, count, expected):
    scores = 100.0 * (torch.arange(count) < correct)
    assert compare_paired_scores(scores, scores).interval == pytest.approx(expected, abs=0.01)


def test_small_sample_has_t_interval():
    scores = torch.tensor([1.0, 2, 3, 4, 5, 6])
    margin = 2.571 * float(scores.std()) / math.sqrt(6)
    interval = compare_paired_scores(scores, scores).interval
    assert interval == pytest.approx((3.5 - margin, 3.5 + margin), abs=0.01)


@given(st.lists(st.floats(0, 100), min_size=1, max_size=20))
def test_interval_contains_value_within_range(values):
    scores = torch.tensor(values)
    accuracy = compare_paired_scores(scores, scores, (0, 100))
    low, high = accuracy.interval
    assert 0 <= low <= accuracy.value + 1e-9
    assert accuracy.value - 1e-9 <= high <= 100


def test_single_example_bounds_no_drop():
    assert compare_paired_scores(torch.tensor([90.0]), torch.tensor([90.0])).drop_bound == 100


def test_bootstrap_matches_closed_form_for_mean():
    before = 50 + 10 * torch.randn(500)
    after = before - 1 + torch.randn(500)
    statistics = [Ratio().compute_statistics(x, torch.full([500], 100.0)) for x in (before, after)]
    actual, expected = Ratio().compare(*statistics), compare_paired_scores(before, after)
    assert actual.interval == pytest.approx(expected.interval, abs=0.15)
    assert actual.drop_interval == pytest.approx(expected.drop_interval, abs=0.015)
    assert actual.drop_bound == pytest.approx(expected.drop_bound, abs=0.015)


def test_nan_score_gives_nan_bound():
    scores = torch.tensor([1.0, 2, math.nan])
    statistics = Ratio().compute_statistics(scores, torch.ones(3))
    assert math.isnan(compare_paired_scores(scores, scores).drop_bound)
    assert math.isnan(Ratio().compare(statistics, statistics).drop_bound)


def test_concatenation_restores_omitted_statistics():
    assert concatenate_statistics([torch.ones(1, 1), torch.ones(1, 2)]).tolist() == [[1, 0], [1, 1]]

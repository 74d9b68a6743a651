"""The size of the next trial, and the drop estimate that guides it."""

import math
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from compressor.search.rounds import CandidateRound
from compressor.search.size_prediction import TARGET_FRACTION, estimate_drop, predict_cost_fraction
from compressor.tasks.scoring import score_outputs
from compressor.tasks.task import TaskSpec, create_task


def create_result(cost_fraction, drop, progress=0.35, margin=0.25):
    return CandidateRound(
        progress=progress,
        cost_fraction=cost_fraction,
        speedup=1 / cost_fraction,
        int8="none",
        drop=drop,
        drop_bound=drop + margin,
        expected_drop=drop,
        passes=drop + margin <= 1,
    )


UNCUT = create_result(1, 0, progress=0)


@given(coefficient=st.floats(0.5, 2.5))
def test_prediction_inverts_the_drop_model(coefficient):
    def compute_drop(cost_fraction, progress):
        return coefficient * math.log(cost_fraction) ** 2 / math.sqrt(progress)

    probe = replace(create_result(0.5, compute_drop(0.5, 0.35)), passes=False)
    fraction = predict_cost_fraction([UNCUT, probe], 0.8, allowed_drop=1)
    assert compute_drop(fraction, 0.8) == pytest.approx(TARGET_FRACTION * 0.75)


@given(drop=st.floats(-5, 50) | st.just(math.nan))
def test_trial_is_smaller_than_every_candidate_that_passed(drop):
    results = [UNCUT, create_result(0.5, 0), create_result(0.3, drop, progress=0.8)]
    assert 0 < predict_cost_fraction(results, 1, allowed_drop=1) < 0.5


def test_drop_estimate_has_less_error_than_the_measured_drop():
    """Labels follow the dense model's logistic probabilities, and the cut adds logit noise."""
    task = create_task(TaskSpec("classification", "output"))

    def score_sample(count):
        logits = 6 * torch.randn(count, 1)
        labels = torch.bernoulli(logits.sigmoid())[:, 0].long()
        dense, noisy = {"output": logits}, {"output": logits + torch.randn(count, 1)}
        return [score_outputs(task, outputs, dense, labels) for outputs in (noisy, dense)]

    after, before = score_sample(400_000)
    true_drop, samples = before.value - after.value, [score_sample(900) for _ in range(100)]
    measured = torch.tensor([before.value - after.value for after, before in samples])
    estimated = torch.tensor([estimate_drop(after, before) for after, before in samples])
    assert (estimated - true_drop).square().mean() < 0.6 * (measured - true_drop).square().mean()

"""Predict the size at which a network will just meet the accuracy limit after its recovery.

With L = log(dense cost / cost) and t the training spent, the drop is modeled as k·L² / √t. The
latest candidate determines k.
"""

import math

from compressor.search.rounds import CandidateRound
from compressor.tasks.scoring import Scores
from exporters.accuracy import FULL_SCALE, ONE_SIDED_Z

PROBE_COST_FRACTION = 0.6
MAX_EXTRAPOLATION = 2.2
"""The largest factor by which a prediction changes L."""
TARGET_FRACTION, FALLBACK_TARGET_FRACTION = 0.8, 0.45
"""Of the allowed drop less its margin of error. The second is for a last-trial fallback."""
FLIP_COEFFICIENT, FLIP_MODEL_ERROR, MIN_FLIP_MODEL_ERROR = 0.4, 0.35, 0.15
"""The c of `estimate_drop`, and its model's standard error, relative and in points."""


def predict_cost_fraction(results: list[CandidateRound], end: float, allowed_drop: float) -> float:
    """Return the fraction of the dense cost for a trial that ends at progress `end`.

    `results` starts with the uncut model.
    """
    if len(results) == 1:
        return PROBE_COST_FRACTION
    latest, passed = results[-1], [result.cost_fraction for result in results[1:] if result.passes]
    is_fallback = end >= 1 and not passed
    headroom = max(allowed_drop - (latest.drop_bound - latest.drop), allowed_drop / 4)
    target = headroom * (FALLBACK_TARGET_FRACTION if is_fallback else TARGET_FRACTION)
    expected = latest.expected_drop * math.sqrt(min(latest.progress / end, 1))
    ratio = math.sqrt(target / max(expected, 1e-9)) if math.isfinite(expected) else 0
    ratio = min(max(ratio, 1 / MAX_EXTRAPOLATION), MAX_EXTRAPOLATION)
    # A candidate that passed is kept, so a trial that is no smaller could gain nothing.
    return min([min(latest.cost_fraction, 0.95) ** ratio, *(0.9 * x for x in passed)])


def estimate_drop(scores: Scores, baseline: Scores) -> float:
    """Estimate the true drop, with less variance than the measured one where that is possible.

    Noise of scale σ on the decision margins changes the correctness of a fraction f ∝ σ of the
    examples, and loses a fraction ∝ σ² of them: drop ≈ c·f² / dense error rate. As f counts both
    directions, it is measured far more precisely than the drop. The two estimates are weighted
    by their inverse variances. This only guides the search: it never decides whether a goal is met.
    """
    accuracy = scores.compare(baseline)
    before, after = baseline.statistics[:, 0], scores.statistics[:, 0]
    error_rate = FULL_SCALE - baseline.value
    if scores.classes is None or not error_rate > 0:
        return accuracy.drop
    flip_rate = FULL_SCALE * float((before != after).double().mean())
    modeled = min(FLIP_COEFFICIENT * flip_rate**2 / error_rate, flip_rate)
    model_variance = (FLIP_MODEL_ERROR * modeled + MIN_FLIP_MODEL_ERROR) ** 2
    variance = ((accuracy.drop_bound - accuracy.drop) / ONE_SIDED_Z) ** 2
    return (accuracy.drop * model_variance + modeled * variance) / (model_variance + variance)

"""Decide whether a run met its goal, and explain a miss."""

import math
from collections.abc import Sequence

from compressor.analysis.units import Analysis
from compressor.core.settings import Settings
from compressor.reporting.schema import ClassResult, GoalResult, Report, ScoreResult
from compressor.search.goals import describe_frozen_layers
from exporters.accuracy import rescale_bound

TIMING_TOLERANCE = 0.97
"""The fraction of a speed goal that meets it: repeated timings differ by about this much."""
NAN_SCORE_MESSAGE = "the metric is NaN on the {} data, so the result cannot be evaluated"


def evaluate_goal(
    settings: Settings,
    report: Report,
    analysis: Analysis,
    float32_speedups: Sequence[float],
    collapsed_class: ClassResult | None,
) -> GoalResult:
    """Return the result of the size or speed goal, or of `--max-drop` if only that is missed.

    Speed goals are evaluated on `float32_speedups`, one for each size, because INT8 comes on top of
    them. `--max-drop` applies to the delivered file. `collapsed_class` is a validation class
    that has lost more than `--max-drop` allows a single class.
    """
    goal = _evaluate_size_goal(settings, report, float32_speedups)
    miss_reason = describe_frozen_layers(analysis)
    if (allowed := settings.goal.allowed_drop) and goal["met"]:
        dense, model, val = report["dense"], report["model"], report["scores"]["val"]
        confidence = settings.goal.confidence
        bound = rescale_bound(val["drop"], val["drop_bound"], confidence)
        is_within = bound <= allowed and not collapsed_class
        if goal["name"] == "max_drop" or not is_within:
            is_smaller = any(model[key] < dense[key] for key in ("macs", "params"))
            is_faster = model["speedup"] > 1 and bool(is_smaller or report["int8"])
            goal = _build_result("max_drop", allowed, bound, is_within and is_faster)
            goal["confidence"] = confidence
            miss_reason = (
                f"no model within it is faster than the dense one: {miss_reason}"
                if is_within
                else _describe_excess_drop(val, bound, allowed, collapsed_class)
            )
    for split_name, score in report["scores"].items():
        if not math.isfinite(score["drop"]):
            goal["met"], miss_reason = False, NAN_SCORE_MESSAGE.format(split_name)
    if not goal["met"]:
        goal["obstacle"] = miss_reason
    return goal


def _evaluate_size_goal(
    settings: Settings, report: Report, float32_speedups: Sequence[float]
) -> GoalResult:
    dense, model = report["dense"], report["model"]
    name, requested = settings.goal.primary
    if name in ("macs", "params"):
        reached = model[name] / dense[name]
        return _build_result(name, requested, reached, reached <= requested * (1 + 1e-9))
    if name != "speedup":  # there is no size to meet; a fixed penalty reports the MACs kept
        return _build_result(name, requested, model["macs"] / (dense["macs"] or 1), True)
    prediction = report["prediction"]
    sizes = list(zip(settings.goal.speedups, float32_speedups[:-1], strict=False))
    missed = (size for size in sizes if size[1] < TIMING_TOLERANCE * size[0])
    final = requested, prediction["speedup"] if prediction else float32_speedups[-1]
    requested, reached = next(missed, final)
    is_met = reached >= max(TIMING_TOLERANCE * requested, 1)
    return _build_result(name, requested, reached, is_met, is_predicted=bool(prediction))


def _build_result(
    name: str, requested: float, reached: float, is_met: bool, is_predicted: bool = False
) -> GoalResult:
    return GoalResult(
        name=name, asked=requested, reached=reached, met=is_met, is_predicted=is_predicted
    )


def _describe_excess_drop(
    val: ScoreResult, bound: float, allowed: float, collapsed: ClassResult | None
) -> str:
    if collapsed:
        return (
            f"class {collapsed['name']!r} falls from {collapsed['dense']:.1f} to "
            f"{collapsed['value']:.1f} on its {collapsed['examples']} validation examples: "
            "give it more --time or data"
        )
    margin = bound - val["drop"]
    observed = f"the {val['examples']} validation examples show a loss of {val['drop']:.2f}"
    if margin > allowed / 2:
        return f"{observed} with a margin of error of {margin:.2f}: give a larger --val"
    return f"{observed}: give it more --time or data"

import math

import pytest

from compressor.core.settings import Settings
from compressor.reporting import goal_evaluation
from compressor.reporting.descriptions import describe_goal


@pytest.fixture(autouse=True)
def no_frozen_layers(monkeypatch):
    monkeypatch.setattr(
        goal_evaluation, "describe_frozen_layers", lambda analysis: "nothing is frozen"
    )


def evaluate_report(drop=0.1, float32_speedups=(2.0,), collapsed_class=None, **options):
    report = {
        "dense": {"macs": 100, "params": 100},
        "model": {"macs": 40, "params": 40, "speedup": 5.0},
        "scores": {"val": {"examples": 500, "drop": drop, "drop_bound": drop + 0.1}},
        "prediction": None,
    }
    settings = Settings.from_options(options)
    return goal_evaluation.evaluate_goal(settings, report, None, float32_speedups, collapsed_class)


@pytest.mark.parametrize(
    ("speedup", "measured", "expected"),
    [(2, [2.1], (2, 2.1, True)), (3, [2.1], (3, 2.1, False)), ("2,4", [1.5, 4.1], (2, 1.5, False))],
)
def test_speed_goal_is_evaluated_on_float32_files(speedup, measured, expected):
    goal = evaluate_report(float32_speedups=measured, speedup=speedup, int8=True)
    assert (goal["asked"], goal["reached"], goal["met"]) == expected


@pytest.mark.parametrize("options", [{}, {"macs": 0.5}, {"speedup": 2, "max_drop": 1}])
def test_nan_score_meets_no_goal(options):
    assert evaluate_report(**options)["met"]
    goal = evaluate_report(drop=math.nan, **options)
    assert not goal["met"]
    assert "NaN" in goal["obstacle"]


@pytest.mark.parametrize("options", [{}, {"macs": 0.5, "max_drop": 1}])
def test_collapsed_class_misses_max_drop(options):
    collapsed = {"name": "rare\x1b", "examples": 40, "dense": 95.0, "value": 20.0}
    line = describe_goal(evaluate_report(collapsed_class=collapsed, **options))
    assert line.startswith("Goal missed: --max-drop 1")
    assert r"'rare\x1b' falls from 95.0 to 20.0" in line

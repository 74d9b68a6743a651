"""Render report.html, a single file that needs no network."""

import math
from importlib.resources import files
from typing import Any

import jinja2
import numpy as np

from compressor.core.escaping import escape_control_characters
from compressor.core.metadata import ModelMetadata
from compressor.graph.factors import INNER_SUFFIX
from compressor.reporting.descriptions import describe_gain, describe_goal, describe_quantized_dense
from compressor.reporting.schema import Report
from compressor.reporting.snippet import render_snippet
from compressor.tasks.task import Task
from exporters.signature import Inputs

MAX_LISTED_OPERATORS = 6


def render_report(report: Report, metadata: ModelMetadata, task: Task, inputs: Inputs) -> str:
    """Return the page for `report`. The other arguments determine its Python snippet."""
    environment = jinja2.Environment(
        autoescape=True,
        finalize=_escape_value,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    source = (files("compressor.reporting") / "report.html.jinja").read_text("utf-8")
    return environment.from_string(source).render(
        report,
        goal_description=describe_goal(report["goal"]),
        gain=describe_gain(report),
        candidate_points=_compute_candidate_points(report),
        quantized=describe_quantized_dense(report),
        curve=_compute_curve_points(report),
        layers=_compare_layers(report["dense"]["layers"], report["model"]["layers"]),
        operators=_compare_operator_times(report["dense"], report["model"]),
        gates=_compute_gate_polygons(report["rounds"]),
        snippet_lines=render_snippet(metadata, task, inputs).split("\n"),
    )


def _escape_value(value: Any) -> Any:
    """Escape control characters in text. Macros return markup, whose values are escaped already."""
    is_text = isinstance(value, str) and not hasattr(value, "__html__")
    return escape_control_characters(value) if is_text else value


def _compare_layers(
    dense: dict[str, list[int]], model: dict[str, list[int]]
) -> list[dict[str, Any]]:
    """Return a table row for each layer, from the weight shapes by layer name."""

    def format_widths(shape: list[int]) -> str:
        return " × ".join(map(str, shape[:2]))

    rows = []
    for name, before in dense.items():
        after = model.get(name)
        kept_count = math.prod(after) if after else 0
        after_text = format_widths(after) if after else "removed"
        if after and (inner := model.get(name + INNER_SUFFIX)):
            after_text = f"{after[0]} × {inner[1]}, through {inner[0]}"
            kept_count += math.prod(inner)
        rows.append(
            {
                "name": name,
                "before": format_widths(before),
                "after": after_text,
                "kept_fraction": kept_count / (math.prod(before) or 1),
            }
        )
    return rows


def _compute_curve_points(report: Report) -> list[dict[str, Any]]:
    """Return each file's speed-up and score, with its chart coordinates in percent."""
    split = list(report["scores"])[-1]
    dense = report["dense"] | {"scores": {split: {"value": report["scores"][split]["dense"]}}}
    results = [dense, *report["sizes"], report["model"] | {"scores": report["scores"]}]
    speedups = [result["speedup"] for result in results]
    values = [result["scores"][split]["value"] for result in results]
    return [
        result | point
        for result, point in zip(results, _plot_points(speedups, values), strict=True)
    ]


def _compute_candidate_points(report: Report) -> list[dict[str, Any]]:
    """Return the accuracy search's candidates, with their validation scores and coordinates."""
    candidates = [x for x in report.get("candidates", []) if math.isfinite(x["drop"])]
    values = [report["scores"]["val"]["dense"] - candidate["drop"] for candidate in candidates]
    points = _plot_points([candidate["speedup"] for candidate in candidates], values)
    return [candidate | point for candidate, point in zip(candidates, points, strict=True)]


def _plot_points(speedups: list[float], values: list[float]) -> list[dict[str, float]]:
    """Return each of `values` with its chart coordinates in percent."""
    if not values:
        return []
    xs = np.interp(speedups, [min(speedups), max(speedups)], [8, 92]).round(1)
    ys = np.interp(values, [min(values) - 0.5, max(values)], [90, 22]).round(1)
    return [{"value": value, "x": x, "y": y} for value, x, y in zip(values, xs, ys, strict=True)]


def _compare_operator_times(*results: dict[str, Any]) -> dict[str, list[float]]:
    """Return the milliseconds in each of `results` of the operators that are slowest in any."""
    times = [(result["time_by_operator"], result["median_ms"]) for result in results]
    names = [name for fractions, _ in times for name in list(fractions)[:MAX_LISTED_OPERATORS]]
    return {name: [fractions.get(name, 0) * ms for fractions, ms in times] for name in names}


def _compute_gate_polygons(rounds: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Return, for each round, polygons in the unit square for its closed and its open gates."""
    polygons = []
    for entry in rounds:
        if history := entry.get("gates"):
            points = [[0, *history[0][1:]], *history, [1, *history[-1][1:]]]
            closed = " ".join(f"{x},{fraction}" for x, fraction, _ in points)
            opened = " ".join(f"{x},{1 - fraction:.4f}" for x, _, fraction in points)
            polygons.append(entry | {"closed": f"0,0 {closed} 1,0", "open": f"0,1 {opened} 1,1"})
    return polygons

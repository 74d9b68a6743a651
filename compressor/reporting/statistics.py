"""Measure models and files, and return the results as the plain data of report.json."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from compressor.analysis.units import Analysis, get_layer_name
from compressor.cost import counts
from compressor.gates.weights import WeightGatedNetwork
from compressor.reporting.schema import ClassResult, ScoreResult
from compressor.tasks.scoring import ClassDrop, Scores
from exporters.files import get_total_size
from exporters.latency import compare_latencies
from exporters.runtime import Session
from exporters.signature import Inputs

MAX_LISTED_CLASSES = 10


def measure_model_size(analysis: Analysis, without_zeros: bool = False) -> dict[str, Any]:
    """Return the MACs, parameters and weight shapes. `without_zeros` omits zeroed weights."""
    shapes = analysis.trace.shapes
    weights = [c.weight for c in analysis.trace.consumers if c.weight.op == "get_attr"]
    zero_count = (
        WeightGatedNetwork(analysis).sum_gated_weights(lambda w: w == 0).sum()
        if without_zeros
        else 0
    )
    return {
        "macs": round(counts.count_macs(analysis).total),
        "params": round(counts.count_parameters(analysis).total) - int(zero_count),
        "layers": {get_layer_name(weight): list(shapes[weight]) for weight in weights},
    }


def summarize_prunable_units(analysis: Analysis) -> dict[str, Any]:
    """Return the result of `gatecut inspect`: the prunable units and the frozen layers."""
    macs = counts.count_macs(analysis)
    mac_fractions = (
        (
            macs.compute_marginal_costs(macs.family_sizes) * macs.family_sizes / (macs.total or 1)
        ).tolist()
        if analysis.unit_count
        else []
    )
    families = [
        {"name": f.name, "kind": f.kind, "units": len(f.units), "macs_share": mac_fraction}
        for f, mac_fraction in zip(analysis.families, mac_fractions, strict=True)
    ]
    return {
        **measure_model_size(analysis),
        "families": families,
        "frozen": analysis.list_frozen_layers(),
    }


def measure_latencies(
    paths: list[Path], runs: list[tuple[Session, Inputs]], seconds: float
) -> list[dict[str, Any]]:
    """Time `runs` against the first of them for `seconds`. `paths` are their files."""
    return [
        {"file": path.name, "bytes": get_total_size(path), **asdict(latency)}
        for path, latency in zip(paths, compare_latencies(runs, seconds), strict=True)
    ]


def split_speedup(
    total: float, float32_speedup: float, exact: float | None
) -> dict[str, float | None]:
    """Split the `total` speed-up into one factor for each transform."""
    return {
        "pruning": float32_speedup / (exact or 1),
        "exact": exact,
        "int8": total / float32_speedup,
    }


def summarize_scores(scores: Scores, baseline: Scores, class_names: list[str]) -> ScoreResult:
    """Compare `scores` with `baseline`, overall and for the classes that lost most."""
    accuracy, drops = scores.compare(baseline), scores.list_class_drops(baseline)
    return ScoreResult(
        metric=scores.metric.name,
        examples=accuracy.examples,
        value=accuracy.value,
        interval=accuracy.interval,
        drop=accuracy.drop,
        drop_interval=accuracy.drop_interval,
        drop_bound=accuracy.drop_bound,
        classes_lost=[summarize_class(drop, class_names) for drop in drops[:MAX_LISTED_CLASSES]],
    )


def summarize_class(drop: ClassDrop, class_names: list[str]) -> ClassResult:
    name = class_names[drop.index] if drop.index < len(class_names) else str(drop.index)
    return ClassResult(name=name, examples=drop.example_count, dense=drop.before, value=drop.after)

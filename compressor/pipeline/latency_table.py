"""Measure a latency table, with which a run on another machine can target this one."""

import tempfile
from pathlib import Path
from typing import Any

import torch

from compressor.analysis.units import Analysis
from compressor.core.measurement_cache import MeasurementCache
from compressor.core.settings import Settings
from compressor.cost.latency import LatencyModel
from compressor.cost.latency_table import serialize_table
from compressor.cost.profiler import LatencyProfiler
from compressor.cost.projection import project_onto_budget
from compressor.graph.unused_tokens import skip_unused_tokens
from compressor.pipeline.capture import export_dense
from compressor.storage import run_directory
from compressor.transforms.cut import cut_network
from exporters.program import Program

COST_FRACTIONS = (1, 0.6, 0.35, 0.2, 0.1, 0)
"""The fractions of the predicted dense latency at which whole models are exported and timed."""


def record_latency_table(program: Program, dense: Analysis, settings: Settings) -> dict[str, Any]:
    """Time each kernel of `dense` at several widths, and whole models at `COST_FRACTIONS`."""
    analysis = Analysis(skip_unused_tokens(dense.network), settings.transforms.keep)
    # With these priorities all widths shrink in proportion, and branches are removed last.
    priorities = torch.ones(analysis.unit_count)
    for family in analysis.families:
        priorities[family.units] = torch.linspace(1, 0, len(family.units))
    with tempfile.TemporaryDirectory() as directory:
        export_dense(program, dense_path := Path(directory, run_directory.DENSE_FILENAME), settings)
        profiler = LatencyProfiler(dense.network, dense_path, settings, MeasurementCache())
        cost_model = LatencyModel(dense, profiler, settings.deployment.batch)
        cost, speedups = cost_model.predict_cost(analysis), {}
        for fraction in COST_FRACTIONS:
            budget = fraction * cost.total
            is_open = project_onto_budget(
                analysis, cost, priorities, budget, cost_model.block_sizes
            )
            predicted = float(cost.evaluate_units(is_open)) / cost_model.dense_cost
            network = cut_network(analysis, is_open.float())
            speedups[predicted] = profiler.measure_speedup(network, predicted)
        return serialize_table(profiler, speedups)

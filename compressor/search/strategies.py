"""Choose the search strategy for a run's goal."""

from pathlib import Path
from typing import Any

from compressor.analysis.units import Analysis
from compressor.core.measurement_cache import MeasurementCache
from compressor.core.settings import Settings
from compressor.core.sources import resolve_existing_file
from compressor.cost.latency_table import LatencyTable
from compressor.cost.profiler import (
    LatencyProfiler,
    LatencySource,
    describe_workload,
)
from compressor.search.accuracy_search import AccuracySearch
from compressor.search.candidate_evaluation import CandidateEvaluator
from compressor.search.context import SearchStrategy
from compressor.search.fixed_penalty import FixedPenaltySearch
from compressor.search.goals import (
    create_size_goals,
    require_prunable_units,
)
from compressor.search.size_search import SizeSearch
from compressor.search.unstructured import UnstructuredSearch, count_allowed_weights
from compressor.tasks.file_scoring import FileScorer
from compressor.tasks.task_data import TaskData


def select_strategies(
    original: Analysis,
    dense: Analysis,
    dense_onnx: Path | None,
    task_data: TaskData,
    settings: Settings,
    measurements: MeasurementCache,
) -> list[SearchStrategy[Any]]:
    """Return one strategy for each requested size, or raise `InputError` for an unreachable goal.

    Goals are relative to `original`, the user's model. `dense` is the equivalent network from which
    training starts.
    """
    if settings.transforms.unstructured:
        count_allowed_weights(dense, settings.goal.params or 1)
        return [UnstructuredSearch()]
    is_accuracy_goal = settings.goal.primary[0] == "max_drop"
    if not (is_accuracy_goal and settings.deployment.int8):
        require_prunable_units(dense)
    if settings.goal.penalty:
        return [FixedPenaltySearch()]
    latency_source: LatencySource
    if table := settings.deployment.latency_table:
        workload = describe_workload(original.network, settings)
        latency_source = LatencyTable(resolve_existing_file(table), workload, measurements.history)
    else:
        latency_source = LatencyProfiler(original.network, dense_onnx, settings, measurements)
    if is_accuracy_goal:
        assert dense_onnx
        scorer = FileScorer(task_data, dense_onnx, settings.deployment.provider)
        return [
            AccuracySearch(
                dense, latency_source, CandidateEvaluator(scorer, settings, measurements)
            )
        ]
    return [
        SizeSearch(goal) for goal in create_size_goals(original, dense, latency_source, settings)
    ]

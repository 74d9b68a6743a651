"""Apply the file transforms to an exported model, within the run's accuracy limit."""

import itertools
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from compressor.core.settings import Settings
from compressor.core.settings.goal import DEFAULT_MAX_DROP, GoalSettings
from compressor.tasks.file_scoring import FileScorer
from compressor.transforms.base import FileContext
from compressor.transforms.registry import FILE_TRANSFORMS
from exporters.signature import Inputs

CALIBRATION_BATCH_COUNT, CALIBRATION_BATCH_SIZE = 16, 8


def transform_file(
    source: Path,
    destination: Path,
    scorer: FileScorer,
    timing_inputs: Inputs,
    settings: Settings,
    is_accurate: Callable[[Path], bool] | None = None,
) -> dict[str, dict[str, Any]]:
    """Write a faster form of the verified file `source` to `destination`, if there is one.

    `is_accurate` replaces the accuracy limit of `settings`. Returns the details of each transform
    that was applied, by name.
    """
    transforms = [transform for transform in FILE_TRANSFORMS if transform.is_enabled(settings)]
    if not transforms:
        return {}
    batches = scorer.task_data.splits.train.iterate_batches(CALIBRATION_BATCH_SIZE, seed=0)
    calibration_inputs = [x for x, _ in itertools.islice(batches, CALIBRATION_BATCH_COUNT)]
    current, details = source, {}
    with tempfile.TemporaryDirectory(dir=destination.parent) as workspace:
        context = FileContext(
            workspace=Path(workspace),
            calibration_inputs=calibration_inputs,
            timing_inputs=timing_inputs,
            target=settings.deployment.target,
            is_accurate=is_accurate or partial(_is_within_limit, scorer, settings.goal, source),
        )
        for transform in transforms:
            if result := transform.run(current, context, calibration_inputs[0]):
                current, details[transform.name] = result.model, result.details
        if details:
            current.replace(destination)
    return details


def _is_within_limit(scorer: FileScorer, goal: GoalSettings, source: Path, candidate: Path) -> bool:
    """An accuracy goal is relative to the dense model. Without one, `source` is the reference."""
    scores = scorer.score_file(candidate)
    if goal.allowed_drop:
        return scores.compute_drop_bound(scorer.score_dense(), goal.confidence) <= goal.allowed_drop
    return scorer.score_file(source).value - scores.value <= DEFAULT_MAX_DROP

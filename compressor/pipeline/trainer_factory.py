"""Create a run's trainer, with its precision, teacher, objective, batches and budget."""

from dataclasses import asdict, replace

import torch

from compressor.analysis.units import Analysis
from compressor.core.measurement_cache import MeasurementCache, compute_digest
from compressor.core.progress import ProgressCallback
from compressor.core.settings import Settings
from compressor.cost import counts
from compressor.data.stream import BatchStream
from compressor.pipeline.training_setup import choose_batch_size, choose_cuda_batch_size
from compressor.storage.codec import encode
from compressor.storage.state_file import RunState
from compressor.tasks.task_data import TaskData
from compressor.training.budget import TrainingBudget
from compressor.training.distributed import DistributedContext
from compressor.training.feature_pairs import find_feature_pairs
from compressor.training.objective import Objective
from compressor.training.precision import Precision, find_fastest_precision
from compressor.training.teacher import Teacher
from compressor.training.trainer import Trainer
from compressor.training.vid import Distiller
from exporters.resizing import resize_batch
from exporters.signature import name_outputs

TRIAL_MACS = 10e9
MIN_CACHED_TEACHER_MACS = 2e6
MIN_BATCH_PER_PROCESS = 16
RANK_SEED_STRIDE = 7919


def choose_precision(state: RunState, device: str, measurements: MeasurementCache) -> Precision:
    """Return the fastest precision for the run's largest network, measuring it at most once."""
    largest = state.teacher or state.network

    def measure_precisions() -> dict[str, object]:
        macs = counts.count_macs(analysis := Analysis(largest)).total or 1
        batch_size = int(max(min(TRIAL_MACS / macs, choose_batch_size(analysis) / 2), 2))
        return asdict(
            find_fastest_precision(largest, resize_batch(largest.example, batch_size), device)
        )

    key = f"precision of {compute_digest(largest.compute_fingerprint())} on {device}"
    return Precision(**measurements.get_or_measure_shared(key, measure_precisions))  # type: ignore[arg-type]


def create_trainer(
    state: RunState,
    task_data: TaskData,
    precision: Precision,
    distributed: DistributedContext,
    progress: ProgressCallback,
) -> Trainer:
    """Create the trainer of this process, which reads its own shard of the training data."""
    settings, initial_progress, data = state.settings, state.record.progress, task_data.splits.train
    largest = Analysis(state.teacher or state.network)
    batch_size = _choose_process_batch_size(largest, len(data), settings, precision, distributed)
    shard = replace(data, rows=data.rows[distributed.rank % len(data) :: distributed.world_size])
    # The second stage of `train` and `cut`, and each rank, get their own random draws.
    seed = settings.training.seed + bool(initial_progress) + RANK_SEED_STRIDE * distributed.rank
    batches = BatchStream(shard, batch_size, seed, state.record.is_flip_invariant, precision.device)

    size_count = max(len(settings.goal.speedups), 1)
    examples = settings.training.epochs and settings.training.epochs * len(data) / size_count
    is_teacher_slow = (
        precision.device == "cpu" and counts.count_macs(largest).total > MIN_CACHED_TEACHER_MACS
    )
    objective = _create_objective(state, task_data, precision, uses_cache=is_teacher_slow)
    budget = TrainingBudget(settings.training.seconds / size_count, examples, initial_progress)
    return Trainer(batches, objective, budget, settings, encode, progress, distributed)


def _choose_process_batch_size(
    analysis: Analysis,
    example_count: int,
    settings: Settings,
    precision: Precision,
    distributed: DistributedContext,
) -> int:
    if settings.training.train_batch:
        return settings.training.train_batch
    size = choose_batch_size(analysis)
    if precision.device.startswith("cuda"):
        size = choose_cuda_batch_size(analysis, example_count, settings.training.epochs)
    if settings.training.epochs:  # Keep the step count equal to that of a single process.
        return max(size // distributed.world_size, min(size, MIN_BATCH_PER_PROCESS))
    return size


def _create_objective(
    state: RunState, task_data: TaskData, precision: Precision, uses_cache: bool
) -> Objective:
    student, settings, teacher, pairs = state.network, state.settings, None, []
    distill = settings.training.distill or ("vid" if state.teacher else "none")
    if state.teacher:
        if distill in ("vid", "mse") or settings.gates.method == "vid":
            pairs = find_feature_pairs(student, state.teacher, settings.training.pair)
        with torch.no_grad():
            output_names = list(name_outputs(student(**student.example)))
        feature_nodes, is_reproducible = (
            [pair.teacher.node for pair in pairs],
            bool(settings.training.epochs),
        )
        teacher = Teacher(
            state.teacher, precision, output_names, feature_nodes, uses_cache, is_reproducible
        )
    distiller = Distiller(pairs, learns_variance=distill != "mse")
    return Objective(task_data.task, precision, teacher, distiller, distill)

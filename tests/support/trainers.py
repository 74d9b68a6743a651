"""Trainers for in-memory classification data, without the rest of the pipeline."""

from compressor.core.settings import Settings
from compressor.data.reader import DataReader
from compressor.data.stream import BatchStream
from compressor.tasks.task import TaskSpec, create_task
from compressor.training.budget import TrainingBudget
from compressor.training.feature_pairs import find_feature_pairs
from compressor.training.objective import Objective
from compressor.training.precision import Precision
from compressor.training.teacher import Teacher
from compressor.training.trainer import Trainer
from compressor.training.vid import Distiller
from exporters.signature import ForwardSignature
from tests.support.small_networks import analyze_module

BATCH_SIZE = 32


def create_test_trainer(model, x, y, step_count, device="cpu"):
    """Return a trainer that distills `model` for `step_count` steps, and the student's analysis."""
    analysis, precision = analyze_module(model, x[:2]), Precision(device=device)
    dense = analysis.network.copy()
    pairs = find_feature_pairs(analysis.network, dense)
    teacher = Teacher(dense, precision, ["output"], [p.teacher.node for p in pairs], False)
    task = create_task(TaskSpec("classification", "output"))
    objective = Objective(task, precision, teacher, Distiller(pairs, True), "vid")
    batches = BatchStream(
        DataReader(ForwardSignature.from_module(model))((x, y)), BATCH_SIZE, 0, device=device
    )
    budget = TrainingBudget(seconds=1, examples=step_count * BATCH_SIZE)
    return Trainer(batches, objective, budget, Settings(), encode=None), analysis

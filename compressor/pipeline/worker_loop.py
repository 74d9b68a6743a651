"""The loop of a worker process, which computes gradients on its shard of the training data."""

from dataclasses import replace
from typing import Any

from compressor.analysis.units import Analysis
from compressor.core.interrupts import InterruptHandler
from compressor.core.progress import ignore_progress
from compressor.data.stream import StreamPosition
from compressor.gates.base import BudgetConstraint, SparsityTarget
from compressor.gates.methods import create_gates
from compressor.pipeline.trainer_factory import create_trainer
from compressor.storage.codec import decode, encode
from compressor.storage.state_file import RunState
from compressor.tasks.task_data import TaskData
from compressor.training.distributed import DistributedContext
from compressor.training.messages import (
    RaiseError,
    ReturnResult,
    RunStep,
    StartPhase,
    StartTraining,
)
from compressor.training.step import GradientStep
from compressor.training.trainer import Trainer


def run_worker_loop(distributed: DistributedContext, state: RunState, task_data: TaskData) -> Any:
    """Execute the leader's messages; return its result, or raise its exception."""
    trainer: Trainer
    step: GradientStep
    interrupts = InterruptHandler()
    # On a signal, the leader saves a checkpoint first and then sends RaiseError.
    with interrupts.install_handlers(), interrupts.defer():
        while True:
            match distributed.receive_message():
                case StartTraining(precision, window):
                    precision = replace(precision, device=distributed.device)
                    trainer = create_trainer(
                        state, task_data, precision, distributed, ignore_progress
                    )
                    trainer.batches.seek(StreamPosition(window))
                case StartPhase() as message:
                    step = _start_phase(trainer, message)
                case RunStep(augmentation_intensity):
                    trainer.batches.augmentation_intensity = augmentation_intensity
                    trainer.compute_gradients(step, next(trainer.batches))
                case ReturnResult(encoded_result):
                    return decode(encoded_result)
                case RaiseError(error):
                    raise error


def broadcast_result[T](distributed: DistributedContext, result: T) -> T:
    """End the workers' loops with `result`, and return it."""
    if distributed.world_size > 1:
        distributed.broadcast_message(ReturnResult(encode(result)))
    return result


def _start_phase(trainer: Trainer, message: StartPhase) -> GradientStep:
    network, distiller = decode(message.encoded_state)
    trainer.objective.distiller.restore(distiller)
    target: SparsityTarget | None = message.penalty
    if message.marginal_costs is not None:
        target = BudgetConstraint.from_marginal_costs(message.marginal_costs)
    gates = None
    if target:
        analysis = Analysis(network, trainer.settings.transforms.keep)
        gates = create_gates(analysis, target, trainer.settings)
    return trainer.create_step(network, gates)

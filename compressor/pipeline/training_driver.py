"""Run the searches and the recovery of a run, from the start or from a checkpoint."""

import itertools
from typing import Any

from compressor.core.measurement_cache import MeasurementCache
from compressor.core.progress import ProgressCallback, ignore_progress
from compressor.graph.network import Network
from compressor.pipeline.preparation import PreparedRun
from compressor.pipeline.trainer_factory import choose_precision, create_trainer
from compressor.search.context import SearchContext, SearchStrategy
from compressor.search.recovery import recover_accuracy
from compressor.search.state import LearnedGates, RecoveryState, SearchState
from compressor.search.strategies import select_strategies
from compressor.storage import run_directory
from compressor.storage.identity import compute_stage_identity
from compressor.storage.run import ActiveRun
from compressor.storage.state_file import RunState
from compressor.tasks.task_data import TaskData
from compressor.training.distributed import DistributedContext
from compressor.training.messages import StartTraining

VALIDATION_BATCH_COUNT, VALIDATION_BATCH_SIZE = 8, 32


class TrainingDriver:
    """Owns the trainer and the search state, and saves both in checkpoints.

    With `prepared`, it trains from the original model. Without it, `state` holds the gates that
    `gatecut train` stored, and only their cut and the recovery remain.
    """

    def __init__(
        self,
        state: RunState,
        task_data: TaskData,
        run: ActiveRun,
        distributed: DistributedContext,
        progress: ProgressCallback,
        prepared: PreparedRun | None = None,
    ) -> None:
        # `state` itself is not kept, as its network would stay in memory after the first cut.
        self.settings, self.record = settings, record = state.settings, state.record
        self.teacher, self.stored_gates = state.teacher, state.learned_gates
        self.task_data, self.run, notes = task_data, run, list[str]()
        identity = record.identity if prepared else compute_stage_identity(state, task_data.splits)
        if checkpoint := run.restore(identity, settings.process.resume, notes.append):
            self.record, search = checkpoint["record"], checkpoint["search"]
            self.record.notes += notes
            self.measurements = MeasurementCache(
                checkpoint["measurements"], checkpoint["latency_history"]
            )
        else:
            search = SearchState(state.network)
            # A run under --time is not repeatable, so it gains nothing from old measurements.
            is_repeatable = settings.training.epochs or not prepared
            saved = run_directory.read_decisions(run.output_directory) if is_repeatable else None
            self.measurements = MeasurementCache(saved)

        progress("Measuring layers", 0)
        self.strategies: list[SearchStrategy[Any]] = []
        if prepared:
            self.strategies = select_strategies(
                prepared.original,
                prepared.analysis,
                prepared.dense_onnx,
                task_data,
                settings,
                self.measurements,
            )
        precision = choose_precision(state, distributed.device, self.measurements)
        trainer = create_trainer(state, task_data, precision, distributed, progress)
        self.context = SearchContext(trainer, self.record.rounds, search)
        if checkpoint:
            trainer.restore(checkpoint["trainer"])
        trainer.checkpoint_callback = lambda: run.save_checkpoint_if_due(self._create_checkpoint)
        distributed.broadcast_message(StartTraining(precision, trainer.batches.position.window))

    @property
    def network(self) -> Network:
        return self.context.state.network

    def learn_final_gates(self) -> RunState:
        """Run everything before the last cut."""
        with self.run.interrupts.defer():
            learned_gates = self._run_strategy()
        self.record.progress = self.context.progress
        self._record_step_count()
        return RunState(
            self.settings, self.record, learned_gates.analysis.network, learned_gates, self.teacher
        )

    def finish(self) -> RunState:
        """Search, cut and recover for each size that is not finished yet."""
        search, size_count = self.context.state, max(len(self.strategies), 1)
        with self.run.interrupts.defer():
            while len(search.finished_sizes) < size_count:
                search.finished_sizes.append(self._finish_size())
                search.network, search.recovery = search.finished_sizes[-1], None
                if len(search.finished_sizes) < size_count:
                    search.network = search.network.copy()
                    self.context.trainer.budget.start_next_budget()
            self.run.save(self._create_checkpoint())
        self._record_step_count()
        # The callback forms a reference cycle, which would keep the teacher in memory.
        self.context.trainer.checkpoint_callback = ignore_progress
        *earlier_sizes, last_size = search.finished_sizes
        return RunState(self.settings, self.record, last_size, earlier_sizes=earlier_sizes)

    def _finish_size(self) -> Network:
        search = self.context.state
        if search.recovery is None:
            search.network = self.context.remove_unused_gathers(
                self.context.cut_and_refit(self.stored_gates or self._run_strategy())
            )
            if self.settings.goal.primary[0] == "max_drop":  # the search verified these weights
                return search.network
            search.recovery = RecoveryState(search.network.copy())
        batches = self.task_data.splits.val.iterate_batches(VALIDATION_BATCH_SIZE, seed=0)
        validation_batches = list(itertools.islice(batches, VALIDATION_BATCH_COUNT))
        return recover_accuracy(self.context, search.recovery, validation_batches)

    def _run_strategy(self) -> LearnedGates:
        search, history = self.context.state, self.measurements.history
        strategy = self.strategies[len(search.finished_sizes)]
        search.strategy_state = search.strategy_state or strategy.create_state()
        learned_gates = strategy.learn_gates(self.context, search.strategy_state)
        search.strategy_state = None
        self.record.speedups_tried = list(history.measured_speedups.values())
        self.record.prediction = history.prediction
        return learned_gates

    def _record_step_count(self) -> None:
        """Add this stage's steps. A checkpoint counts them separately, so call this after it."""
        if self.record.step_count is not None:
            self.record.step_count += self.context.trainer.step_count

    def _create_checkpoint(self) -> dict[str, Any]:
        """Return a checkpoint's contents. The keys are part of the storage format."""
        return {
            "record": self.record,
            "search": self.context.state,
            "measurements": self.measurements.entries,
            "latency_history": self.measurements.history,
            "trainer": self.context.trainer.create_snapshot(),
        }

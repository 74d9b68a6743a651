"""The training loop, used with gates while the model shrinks and without them for recovery."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from compressor.core.memory import reclaim_memory
from compressor.core.progress import ProgressCallback, ignore_progress
from compressor.core.randomness import seed_generators
from compressor.core.settings import Settings
from compressor.data.augmentation import compute_intensity
from compressor.data.dataset import Batch
from compressor.data.stream import BatchStream, StreamPosition
from compressor.gates.base import FixedPenalty, Gates, GatesSnapshot
from compressor.graph.generated_code import GeneratedCode
from compressor.graph.network import Network
from compressor.graph.nodes import get_argument, get_operator_name
from compressor.training.batch_norm import estimate_statistics, has_stale_statistics
from compressor.training.budget import BudgetSnapshot, TrainingBudget
from compressor.training.distributed import DistributedContext
from compressor.training.echo import echo_batches
from compressor.training.messages import RunStep, StartPhase
from compressor.training.objective import Objective
from compressor.training.phase import PhaseSnapshot, TrainingPhase
from compressor.training.step import GradientStep
from compressor.training.vid import DistillerSnapshot
from exporters.resizing import get_batch_size

MIN_STATISTICS_BATCHES, MAX_STATISTICS_BATCHES = 8, 64
"""Forward passes that re-estimate batch norms. The minimum costs about two steps."""
SYNCHRONIZATION_INTERVAL = 32
"""The host waits for the device once in this many steps, to read the non-finite flags."""


@dataclass(frozen=True)
class TrainerSnapshot:
    """The state of a `Trainer` between two steps, apart from the network's own tensors."""

    budget: BudgetSnapshot
    position: StreamPosition
    distiller: DistillerSnapshot
    phase: PhaseSnapshot | None
    """None between phases."""
    gates: GatesSnapshot | None
    step_count: int


@dataclass
class Trainer:
    batches: BatchStream
    objective: Objective
    budget: TrainingBudget
    settings: Settings
    encode: Callable[[Any], Any]
    """Serializes the network and the distiller for the worker processes."""
    report_progress: ProgressCallback = ignore_progress
    distributed: DistributedContext = field(default_factory=DistributedContext)
    checkpoint_callback: Callable[[], None] = ignore_progress
    """Called whenever the run could resume from `create_snapshot()`."""
    step_count: int = 0
    """The optimizer steps of all phases so far."""
    _phase: TrainingPhase | None = None
    _step: GradientStep | None = None
    _pending_snapshot: TrainerSnapshot | None = None

    def train(
        self,
        network: Network,
        stage: str,
        until: float,
        gates: Gates | None = None,
        decay: bool = False,
        rate_multiplier: float = 1,
    ) -> None:
        """Train `network` in place, and leave it in eval mode on the CPU.

        Args:
            stage: the label that the progress callback receives.
            until: the budget's progress at which the phase ends.
            gates: trained together with the weights, if given.
            decay: whether the learning rate falls to zero at `until`.
            rate_multiplier: a multiplier of the weights' learning rate.
        """
        if self.budget.progress >= until and not decay:
            return
        reclaim_memory(network)
        step = self.create_step(network, gates)
        step_count = self._run_phase(step, stage, until, decay, rate_multiplier)
        del step
        network.generated_code = None
        was_augmented, self.batches.augmentation_intensity = self.batches.is_strongly_augmented, 0.0
        # Gated weights are cut and trained again, so only a decaying phase ends in final weights.
        if decay and (was_augmented or has_stale_statistics(network, step_count)):
            self._estimate_statistics(network, step_count)
        if gates:
            gates.move_to("cpu")
        reclaim_memory(network)
        self.objective.precision.release_network(network.eval().requires_grad_())

    def create_step(self, network: Network, gates: Gates | None) -> GradientStep:
        """Move `network` and `gates` to the device, in train mode. Fine-tuning uses no dropout."""
        from_scratch = self.settings.training.from_scratch
        self.objective.precision.prepare_network(network)
        network.train(dropout=from_scratch)
        # Most rows of an embedding table get no gradient, yet would dominate Adam's time.
        for table in _find_embedding_tables(network):
            table.requires_grad_(from_scratch)
        if gates:
            gates.move_to(self.objective.precision.gate_device)
        network.generated_code = GeneratedCode(network.body)
        return GradientStep(self.objective, network, gates)

    def compute_gradients(self, step: GradientStep, batch: Batch) -> int:
        """Run backward on each process's `batch`, and return the total example count."""
        batch_size = get_batch_size(batch[0])
        # Gate noise and dropout are independent of the data's draws, and of the other ranks.
        seed_generators(self.settings.training.seed, self.distributed.rank, self.step_count)
        self.step_count += 1
        if self.distributed.world_size == 1:
            step(batch)
            return batch_size
        with self.distributed.average_gradients(step.tensors, batch_size) as example_count:
            step(batch)
        return int(example_count)

    def _run_phase(
        self, step: GradientStep, stage: str, until: float, decay: bool, rate_multiplier: float
    ) -> int:
        """Step until the budget's progress reaches `until`; return the phase's step count."""
        network, gates = step.network, step.gates
        if (start := self.budget.progress) >= until:
            return 0
        phase = TrainingPhase(network, start, until, self.settings.training.from_scratch)
        self._start_phase(phase, step)
        preserves_zeros = self.settings.transforms.unstructured and decay
        masks = [(w, w != 0) for w in network.parameters() if preserves_zeros and w.ndim > 1]
        batches: Iterator[Batch] = self.batches
        is_single_process = self.distributed.world_size == 1
        # A budget in examples gains nothing from cheaper steps, and must not depend on the cache.
        if decay and self.objective.teacher and not self.budget.examples and is_single_process:
            batches = echo_batches(batches, self.objective.teacher)
        while True:
            with self.budget.pause():
                if (progress := self.budget.progress) >= until:
                    break
                self.checkpoint_callback()
            self.batches.augmentation_intensity = self._compute_augmentation_intensity()
            self.distributed.broadcast_message(RunStep(self.batches.augmentation_intensity))
            self.budget.add_examples(self.compute_gradients(step, next(batches)))
            phase.step(progress, decay, rate_multiplier)
            for weight, mask in masks:
                weight.data *= mask
            if gates:
                gates.step(phase.get_completed_fraction(self.budget.progress))
            if phase.step_count % SYNCHRONIZATION_INTERVAL == 1:
                step.require_finite_losses()
            self.report_progress(stage, self.budget.progress)
        step.require_finite_losses()
        self._phase = self._step = None
        return phase.step_count

    def _compute_augmentation_intensity(self) -> float:
        example_count = len(self.batches.data) * self.distributed.world_size
        return compute_intensity(self.budget.estimate_total_examples() / example_count)

    def _estimate_statistics(self, network: Network, step_count: int) -> None:
        batch_count = min(max(step_count // 100, MIN_STATISTICS_BATCHES), MAX_STATISTICS_BATCHES)
        network.train(dropout=False)
        with self.objective.precision.autocast():
            estimate_statistics(network, (inputs for inputs, _ in self.batches), batch_count)

    def create_snapshot(self) -> TrainerSnapshot:
        """Raise `InputError` if a loss was not finite, so that no checkpoint holds NaN weights."""
        if self._step:
            self._step.require_finite_losses()
        gates = self._step.gates if self._step else None
        return TrainerSnapshot(
            self.budget.create_snapshot(),
            self.batches.position,
            self.objective.distiller.create_snapshot(),
            self._phase.create_snapshot() if self._phase else None,
            gates.create_snapshot() if gates else None,
            self.step_count,
        )

    def restore(self, snapshot: TrainerSnapshot) -> None:
        """Restore `snapshot`. Its phase, if any, and the timer resume in the next `train` call."""
        self.budget.restore(snapshot.budget, is_running=snapshot.phase is None)
        self.batches.seek(snapshot.position)
        self.objective.distiller.restore(snapshot.distiller)
        self.step_count, self._pending_snapshot = snapshot.step_count, snapshot

    def _start_phase(self, phase: TrainingPhase, step: GradientStep) -> None:
        network, gates = step.network, step.gates
        snapshot, self._pending_snapshot = self._pending_snapshot, None
        if snapshot and snapshot.phase:
            phase.restore(snapshot.phase)
            if gates and snapshot.gates:
                gates.restore(snapshot.gates)
            self.budget.start_timer()
        self._phase, self._step = phase, step
        if self.distributed.world_size > 1:
            self.distributed.broadcast_message(self._create_phase_message(network, gates))

    def _create_phase_message(self, network: Network, gates: Gates | None) -> StartPhase:
        state = self.encode((network, self.objective.distiller.create_snapshot()))
        if gates is None:
            return StartPhase(state)
        if isinstance(gates.target, FixedPenalty):
            return StartPhase(state, penalty=gates.target)
        return StartPhase(state, marginal_costs=gates.target.compute_marginal_costs())


def _find_embedding_tables(network: Network) -> list[nn.Parameter]:
    lookups = [node for node in network.graph.nodes if get_operator_name(node) == "embedding"]
    tables = [get_argument(node, "weight") for node in lookups]
    return [network.get_tensor(table) for table in tables if table.op == "get_attr"]

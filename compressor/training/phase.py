"""The optimizer and learning-rate schedule of one training phase."""

import math
from collections import defaultdict
from dataclasses import dataclass

import torch

from compressor.gates.adam import AdamMoments
from compressor.graph.network import Network
from compressor.graph.nodes import get_operator_name

# Learning rates are relative to each tensor's RMS. Batch norm tolerates a higher one.
RATE_WITH_BATCH_NORM = 0.006
RATE_WITHOUT_BATCH_NORM = 0.002
REFERENCE_FAN_IN = 900
"""The fan-in for which the rates hold. A step changes a layer's output by √fan-in."""
MAX_FAN_IN_FACTOR = 3.0
MAX_RATE = 0.02
"""The rate of training from scratch, and the upper limit for long runs."""
SHORT_RUN_STEPS = 1000
"""Above this step count, the rate grows with the square root of the run's length."""
WARMUP_STEPS = 8


@dataclass(frozen=True)
class PhaseSnapshot:
    """The state of a `TrainingPhase`. Dictionaries are keyed by parameter name."""

    start: float
    step_count: int
    weight_scales: dict[str, float]
    moments: dict[str, AdamMoments]


class TrainingPhase:
    """Trains `network` while the budget's progress goes from `start` to `until`."""

    def __init__(self, network: Network, start: float, until: float, from_scratch: bool) -> None:
        self.start, self.until, self.step_count = start, until, 0
        self.weights = {name: w for name, w in network.body.named_parameters() if w.requires_grad}
        self.weight_scales = {
            name: max(float(w.detach().square().mean().sqrt()), 0.01 if w.ndim > 1 else 0.1)
            for name, w in self.weights.items()
        }
        self.betas = (0.9 if from_scratch else 0.8, 0.99)
        self.optimizer = self._create_optimizer()
        has_norms = any(get_operator_name(node) == "batch_norm" for node in network.graph.nodes)
        base_rate = RATE_WITH_BATCH_NORM if has_norms else RATE_WITHOUT_BATCH_NORM
        self.short_run_rate = (
            MAX_RATE if from_scratch else base_rate * self._compute_fan_in_factor()
        )

    def get_completed_fraction(self, progress: float) -> float:
        return min((progress - self.start) / (self.until - self.start), 1)

    def step(self, progress: float, decay: bool, rate_multiplier: float = 1) -> None:
        """Update the weights after the backward pass of a batch that started at `progress`.

        With `decay`, the learning rate falls linearly to zero at the end of the phase.
        """
        is_warm = self.step_count >= WARMUP_STEPS
        run_steps = self.step_count / (progress - self.start) if is_warm else 0
        self.step_count += 1
        rate = rate_multiplier * self.short_run_rate
        rate = min(rate * math.sqrt(max(run_steps / SHORT_RUN_STEPS, 1)), MAX_RATE)
        rate *= min(
            self.step_count / WARMUP_STEPS, 1 - decay * self.get_completed_fraction(progress)
        )
        for group in self.optimizer.param_groups:
            group["lr"] = rate * group["scale"]
            # Cancels the norm growth from gradient noise, which would raise later phases' rates.
            group["weight_decay"] = rate / (2 * group["scale"])
        self.optimizer.step()
        self.optimizer.zero_grad()

    def create_snapshot(self) -> PhaseSnapshot:
        moments = {
            name: state
            for name, weight in self.weights.items()
            if (state := AdamMoments.read_from(self.optimizer, weight))
        }
        return PhaseSnapshot(self.start, self.step_count, self.weight_scales, moments)

    def restore(self, snapshot: PhaseSnapshot) -> None:
        self.start, self.step_count = snapshot.start, snapshot.step_count
        self.weight_scales = snapshot.weight_scales
        self.optimizer = self._create_optimizer()
        for name, moments in snapshot.moments.items():
            moments.write_to(self.optimizer, self.weights[name])

    def _create_optimizer(self) -> torch.optim.AdamW:
        """Group the tensors by their scale in half octaves, as each group is one fused kernel."""
        by_scale = defaultdict(list)
        for name, weight in self.weights.items():
            by_scale[2 ** (round(2 * math.log2(self.weight_scales[name])) / 2)].append(weight)
        groups = [{"params": weights, "scale": scale} for scale, weights in by_scale.items()]
        return torch.optim.AdamW(groups, betas=self.betas, fused=True)

    def _compute_fan_in_factor(self) -> float:
        """Return √(REFERENCE_FAN_IN / fan-in), with the fan-in averaged over all weights."""
        layers = [w for w in self.weights.values() if w.ndim > 1]
        fan_in_sum = sum(w.numel() * w.shape[1:].numel() for w in layers)
        ratio = REFERENCE_FAN_IN * sum(w.numel() for w in layers) / fan_in_sum if fan_in_sum else 1
        return min(math.sqrt(ratio), MAX_FAN_IN_FACTOR)

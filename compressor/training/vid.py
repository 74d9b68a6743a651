"""Variational information distillation (Ahn et al., 2019).

For teacher features t and student features s, mean(½ log v + (t − μ(s))² / 2v) bounds their
mutual information from below, up to sign and a constant. μ is linear in the channels, and v is one
learned variance for each teacher channel. With v = 1 this is mean-squared-error matching.
"""

from dataclasses import dataclass, field, replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from compressor.analysis.units import Analysis
from compressor.gates.gated import gather_unit_values
from compressor.gates.regression import PendingUpdates, RunningRegression
from compressor.graph.network import NodeValues
from compressor.training.feature_pairs import FeaturePair, FeatureTap

VARIANCE_FLOOR = 0.05
"""Relative to the teacher's mean square. Without it, a copy of the teacher has a loss of −∞."""
VARIANCE_LEARNING_RATE = 0.1
MAX_ROWS = 8192
MAX_OUTPUT_CHANNELS = 2048
"""Wider outputs, such as vocabulary logits, are regressed as a single channel."""
REGRESSION_INTERVALS = ((256, 16), (8, 4), (0, 1))
"""From which step μ is solved at which interval; a solve can cost as much as a small step."""
MAX_ACCELERATOR_ELEMENTS = 2**21
"""On an accelerator, narrow features may have more than MAX_ROWS rows, up to this size."""


@dataclass
class InformationBound:
    """The loss for one pair of tensors, with its regression μ and variance v."""

    learns_variance: bool
    regression: RunningRegression = field(default_factory=RunningRegression)
    raw_variance: Tensor = torch.zeros(0)
    """The inverse softplus of v − VARIANCE_FLOOR; empty until the first call."""
    step_count: int = 0
    """Since the last cut."""

    @property
    def variance(self) -> Tensor:
        if not self.learns_variance:
            return torch.ones(())
        return F.softplus(self.raw_variance) + VARIANCE_FLOOR

    def __call__(self, student: Tensor, teacher: Tensor, updates: PendingUpdates) -> Tensor:
        """Return the loss of centered [rows, channels]; update v, and append μ's update."""
        if self.regression.is_empty:
            self.regression.update(student, teacher)
        else:
            updates.append(partial(self._update_regression, student.detach(), teacher))
        errors = (teacher - self.regression.predict(student)).square().mean(0)
        if self.learns_variance:
            self._update_variance(errors.detach())
        v = self.variance.detach()
        return (v.log() / 2 + errors / (2 * v)).mean()

    def _update_regression(self, student: Tensor, teacher: Tensor) -> None:
        interval = next(steps for start, steps in REGRESSION_INTERVALS if self.step_count >= start)
        if self.step_count % interval == 0:
            self.regression.update(student, teacher)
        self.step_count += 1

    def _update_variance(self, errors: Tensor) -> None:
        """Take a gradient step on the loss, scaled so that all variances converge equally fast."""
        if not len(self.raw_variance):
            self.raw_variance = errors.clamp(0.01, 10).expm1().log()
        self.raw_variance = self.raw_variance.to(errors)
        direction = (errors / self.variance - 1).clamp_max(4)
        self.raw_variance += VARIANCE_LEARNING_RATE * direction


@dataclass(frozen=True)
class DistillerSnapshot:
    feature_bounds: list[tuple[FeaturePair, InformationBound]]
    output_bounds: dict[str, InformationBound]
    """Keyed by output name."""


class Distiller:
    """The bounds of all feature pairs. They are outside the network, so they are not exported."""

    def __init__(self, pairs: list[FeaturePair], learns_variance: bool) -> None:
        self.learns_variance = learns_variance
        self.reset_pairs(pairs)

    def reset_pairs(self, pairs: list[FeaturePair]) -> None:
        """Discard the learned state, and distill at `pairs` from now on."""
        self.feature_bounds = [(pair, InformationBound(self.learns_variance)) for pair in pairs]
        self.output_bounds: dict[str, InformationBound] = {}

    @property
    def pairs(self) -> list[FeaturePair]:
        return [pair for pair, _ in self.feature_bounds]

    def create_snapshot(self) -> DistillerSnapshot:
        return DistillerSnapshot(self.feature_bounds, self.output_bounds)

    def restore(self, snapshot: DistillerSnapshot) -> None:
        self.feature_bounds, self.output_bounds = snapshot.feature_bounds, snapshot.output_bounds

    def create_feature_slots(self) -> NodeValues:
        """Return the dictionary that `Network.run` fills with the student's features."""
        return dict.fromkeys(pair.student.node for pair in self.pairs)

    def compute_feature_loss(
        self, student: NodeValues, teacher: NodeValues, updates: PendingUpdates
    ) -> Tensor:
        """Return the weighted sum of the pairs' bounds, given both networks' features."""
        total = torch.zeros(())
        for pair, bound in self.feature_bounds:
            s = student[pair.student.node].movedim(pair.student.dim, -1)
            t = teacher[pair.teacher.node].movedim(pair.teacher.dim, -1)
            has_skipped_tokens = s.ndim == 3 and s.shape[1] == 1 < t.shape[1]
            is_comparable = len(s) == len(t) and s.numel() and t.numel()
            if is_comparable and not has_skipped_tokens:
                total = total + pair.weight * bound(*_normalize_rows(s, t), updates)
        return total

    def compute_output_loss(
        self, student: dict[str, Tensor], teacher: dict[str, Tensor], updates: PendingUpdates
    ) -> Tensor:
        """Return the sum of one bound for each of the `teacher` outputs."""
        total = torch.zeros(())
        for name, target in teacher.items():
            s, t = map(_move_channels_last, (student[name], target))
            if t.shape[-1] > MAX_OUTPUT_CHANNELS:
                s, t = s.reshape(-1, 1), t.reshape(-1, 1)
            bound = self.output_bounds.setdefault(name, InformationBound(learns_variance=True))
            total = total + bound(*_normalize_rows(s, t), updates)
        return total

    def apply_cut(self, analysis: Analysis, is_open: Tensor, remaining_nodes: set[str]) -> None:
        """Restrict the regressions to the channels in `is_open`, of shape [units].

        A pair at the end of a removed residual branch moves to that branch's shortcut.
        """
        nodes = {node.name: node for node in analysis.network.graph.nodes}
        shortcuts = {
            b.join: b.join.all_input_nodes[1 - b.operand_index] for b in analysis.branches.values()
        }
        bounds = []
        for pair, bound in self.feature_bounds:
            node, dim = nodes[pair.student.node], pair.student.dim
            while node.name not in remaining_nodes and node in shortcuts:
                node = shortcuts[node]
            if node.name in remaining_nodes:
                units = analysis.get_units_along(node, dim)
                bound.regression.select_inputs(gather_unit_values(is_open, units))
                bound.step_count = 0
                bounds.append((replace(pair, student=FeatureTap(node.name, dim)), bound))
        self.feature_bounds = bounds


def _move_channels_last(output: Tensor) -> Tensor:
    if output.ndim < 2:
        return output.reshape(-1, 1)
    return output.movedim(1, -1) if output.ndim > 3 else output


def _normalize_rows(student: Tensor, teacher: Tensor) -> tuple[Tensor, Tensor]:
    """Convert channels-last tensors to centered [rows, channels], with a row per pixel or token.

    The teacher's rows are scaled to a mean square of 1. Unequal resolutions are pooled first.
    """
    pair = [student, teacher]
    if student.shape[:-1] != teacher.shape[:-1]:
        if student.ndim == teacher.ndim == 4:
            size = min(student.shape[1], teacher.shape[1]), min(student.shape[2], teacher.shape[2])
            pair = [F.adaptive_avg_pool2d(x.movedim(-1, 1), size).movedim(1, -1) for x in pair]
        else:
            pair = [x.reshape(len(x), -1, x.shape[-1]).mean(1) for x in pair]
    has_tokens = pair[0].ndim == 3 and min(x.shape[-1] for x in pair) > 2
    s, t = (x.flatten(0, -2) for x in pair)
    max_rows = MAX_ROWS if s.is_cpu else max(MAX_ROWS, MAX_ACCELERATOR_ELEMENTS // t.shape[1])
    if len(s) > max_rows:
        indices = torch.randint(len(s), [max_rows], device=s.device)
        s, t = s.index_select(0, indices), t.index_select(0, indices)
    s, t = _center_rows(s.float(), has_tokens), _center_rows(t.float(), has_tokens)
    return s, t / t.square().mean().sqrt().clamp_min(1e-6)


def _center_rows(rows: Tensor, has_tokens: bool) -> Tensor:
    if not has_tokens:
        return rows - rows.mean(0)
    # Standardize both axes: a transformer's outlier tokens and channels would dominate the loss.
    rows = F.layer_norm(rows, rows.shape[-1:])
    return (rows - rows.mean(0)) / (rows.detach().std(0, correction=0) + 0.1)

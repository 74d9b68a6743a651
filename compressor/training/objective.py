"""The loss of one batch: labels, the teacher's outputs and features, and the gates' own term."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from compressor.data.dataset import Batch
from compressor.gates.base import Gates
from compressor.gates.regression import PendingUpdates
from compressor.graph.network import Network
from compressor.tasks.outcome import BatchOutcome
from compressor.tasks.task import Outputs, Task
from compressor.training.precision import Precision
from compressor.training.teacher import Teacher
from compressor.training.vid import Distiller
from exporters.errors import InputError
from exporters.signature import name_outputs

FEATURE_WEIGHTS = {"vid": 50.0, "mse": 250.0}
"""Keyed by `--distill`. The gradients are equal where a fifth of the variance is unexplained."""


@dataclass(frozen=True)
class Objective:
    task: Task
    precision: Precision
    teacher: Teacher | None
    distiller: Distiller
    distill: str
    """The value of `--distill`."""

    def __call__(self, network: Network, batch: Batch) -> Tensor:
        """Return the scalar task loss of `network`, without the stateful feature loss."""
        inputs, labels = self.precision.move_to_device(batch)
        targets = self.teacher(inputs)[0] if self.teacher and self.distill != "none" else {}
        with self.precision.autocast():
            outputs = name_outputs(network.run(inputs, {}))
        loss = self.task.compute_loss(outputs, _select_comparable_targets(outputs, targets), labels)
        require_finite_loss(detect_non_finite(loss, batch))
        return loss

    def compute_training_loss(
        self, model: Network | Gates, batch: Batch
    ) -> tuple[Tensor, PendingUpdates]:
        """Return the scalar loss of a batch on the device, and the regressions' pending updates."""
        inputs, labels = batch
        gates = model if isinstance(model, Gates) else None
        uses_bound = gates is not None and gates.uses_information_bound
        needs_teacher = self.distill != "none" or uses_bound
        targets, teacher_features = (
            self.teacher(inputs) if self.teacher and needs_teacher else ({}, {})
        )
        features = self.distiller.create_feature_slots()
        updates: PendingUpdates = []
        with self.precision.autocast():
            if isinstance(model, Gates):
                outputs = name_outputs(model(inputs, features))
            else:
                outputs = name_outputs(model.run(inputs, {}, features))
        targets = _select_comparable_targets(outputs, targets)

        if uses_bound:
            loss = self.distiller.compute_output_loss(outputs, targets, updates)
        else:
            loss = self.task.compute_loss(outputs, targets, labels)
        if feature_weight := 1.0 if uses_bound else FEATURE_WEIGHTS.get(self.distill):
            feature_loss = self.distiller.compute_feature_loss(features, teacher_features, updates)
            loss = loss + feature_weight * feature_loss
        if gates:
            outcome = BatchOutcome(self.task, outputs, targets, labels)
            loss = loss + gates.compute_method_loss(outcome, updates)
        return loss, updates


def detect_non_finite(loss: Tensor, batch: Batch) -> Tensor:
    """Return the booleans [`loss` is not finite, and neither is `batch`], without a host read."""
    is_data_finite = loss.new_ones((), dtype=torch.bool)
    for x in tree_leaves(batch):
        if isinstance(x, Tensor) and x.is_floating_point():
            is_data_finite = is_data_finite & x.isfinite().all()
    has_failed = ~loss.detach().isfinite()
    return torch.stack([has_failed, has_failed & ~is_data_finite])


def require_finite_loss(flags: Tensor) -> None:
    """Read `flags` from `detect_non_finite`, and raise an `InputError` that names the cause."""
    has_failed, is_caused_by_data = flags.cpu().tolist()
    if has_failed:
        cause = "the data holds NaN or infinity" if is_caused_by_data else "the model overflowed"
        raise InputError(f"the loss is NaN: {cause}")


def _select_comparable_targets(outputs: Outputs, targets: Outputs) -> Outputs:
    """Omit empty outputs, and those whose data-dependent shape differs from the teacher's."""
    return {name: y for name, y in targets.items() if y.numel() and y.shape == outputs[name].shape}

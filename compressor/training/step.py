"""The forward and backward pass of one training step, which never waits for the device."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from compressor.data.dataset import Batch
from compressor.gates.base import BudgetConstraint, Gates
from compressor.gates.gated import GatedNetwork
from compressor.gates.regression import PendingUpdates
from compressor.graph.network import Network
from compressor.training.cuda_graphs import GraphedFunction
from compressor.training.objective import Objective, detect_non_finite, require_finite_loss


@dataclass(frozen=True)
class BackwardResult:
    gradients: list[Tensor | None]
    non_finite_flags: Tensor
    regression_updates: PendingUpdates


class GradientStep:
    """Sets the gradients of `network` and `gates`, which are on the device, for a batch.

    Attributes:
        tensors: the trainable tensors in graph order, which is equal in all processes.
    """

    def __init__(self, objective: Objective, network: Network, gates: Gates | None) -> None:
        self.network, self.gates = network, gates
        weights = (w for w in network.get_tensors().values() if isinstance(w, nn.Parameter))
        self.tensors: list[Tensor] = [w for w in weights if w.requires_grad]
        self.tensors += [gates.logits] if gates else []
        # A fixed λ is chosen for the task loss; the gated feature loss would outweigh it.
        has_budget = gates and isinstance(gates.target, BudgetConstraint)
        if gates and has_budget and isinstance(gates.gated_network, GatedNetwork):
            taps = (pair.student for pair in objective.distiller.pairs)
            gates.gated_network.set_gated_features({tap.node: tap.dim for tap in taps})
        device = torch.device(objective.precision.device)
        self._non_finite_flags = torch.zeros(2, dtype=torch.bool, device=device)
        self.run_backward: Callable[[Batch], BackwardResult] = partial(
            _run_backward, objective, gates or network, self.tensors
        )
        # A user's own loss may depend on Python state, which a replay would not see.
        if device.type == "cuda" and objective.task.is_storable:
            self.run_backward = GraphedFunction(self.run_backward)

    def __call__(self, batch: Batch) -> None:
        result = self.run_backward(batch)
        for tensor, gradient in zip(self.tensors, result.gradients, strict=True):
            tensor.grad = gradient
        self._non_finite_flags |= result.non_finite_flags
        for update in result.regression_updates:
            update()

    def require_finite_losses(self) -> None:
        """Wait for the device, and raise `InputError` if any loss so far was not finite."""
        require_finite_loss(self._non_finite_flags)


def _run_backward(
    objective: Objective, model: Network | Gates, tensors: list[Tensor], batch: Batch
) -> BackwardResult:
    for tensor in tensors:
        tensor.grad = None
    with _allow_tensor_float():
        loss, updates = objective.compute_training_loss(model, batch)
        loss.backward()
    return BackwardResult([x.grad for x in tensors], detect_non_finite(loss, batch), updates)


@contextmanager
def _allow_tensor_float() -> Iterator[None]:
    """Let CUDA's float32 products use tensor cores; they are still more exact than bfloat16."""
    matmul = torch.backends.cuda.matmul
    previous, matmul.fp32_precision = matmul.fp32_precision, "tf32"
    try:
        yield
    finally:
        matmul.fp32_precision = previous

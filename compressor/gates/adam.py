"""The per-tensor state of torch's Adam, in a form that checkpoints can store."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.optim import Optimizer


@dataclass(frozen=True)
class AdamMoments:
    """The scalar step count, and the two moments in the shape of their parameter."""

    step: Tensor
    exp_avg: Tensor
    exp_avg_sq: Tensor

    @classmethod
    def read_from(cls, optimizer: Optimizer, parameter: Tensor) -> Self | None:
        """Return the state of `parameter`, or None if it has not been updated yet."""
        state = optimizer.state.get(parameter)
        return cls(**state) if state else None

    def write_to(self, optimizer: Optimizer, parameter: Tensor) -> None:
        """Copy the moments into the device and strides of `parameter`, as fused Adam requires."""
        optimizer.state[parameter] = {
            "step": self.step.to(parameter.device, copy=True),
            "exp_avg": torch.empty_like(parameter).copy_(self.exp_avg),
            "exp_avg_sq": torch.empty_like(parameter).copy_(self.exp_avg_sq),
        }

"""The per-example rewards of one training batch, for gate methods that learn from rewards."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from compressor.tasks.task import Outputs, Task


@dataclass(frozen=True)
class BatchOutcome:
    task: Task
    outputs: Outputs
    dense: Outputs
    """Empty if there is no teacher."""
    labels: Any

    @torch.no_grad()
    def compute_correctness(self, sampled: bool) -> Tensor:
        """Return the student's `Task.compute_reward`, [batch]."""
        return self.task.compute_reward(self.outputs, self._reference, self.labels, sampled)

    @torch.no_grad()
    def compute_teacher_confidence(self) -> Tensor:
        """Return the teacher's expected reward, [batch]: a baseline that no gate influences."""
        if not self._reference:
            return torch.ones_like(self.compute_correctness(sampled=False))
        return self.task.compute_reward(self.dense, self.dense, self.labels, is_sampled=True)

    @property
    def _reference(self) -> Outputs:
        """`dense`, unless it lacks the scored output."""
        return self.dense if self.task.spec.output in self.dense else {}

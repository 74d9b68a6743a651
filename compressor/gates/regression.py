"""Online ridge regression with exponential forgetting, which needs no learning rate."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

FORGETTING_FACTOR = 0.9

type PendingUpdates = list[Callable[[], None]]
"""Regression updates, which run after the backward pass and outside any CUDA graph."""


@dataclass
class RunningRegression:
    """A linear map without intercept. Both sums are scalar zeros until the first update.

    `slope` is updated in place, so that a captured CUDA graph predicts with the current one.
    """

    gram: Tensor = torch.zeros(())
    """The discounted sum of xᵀx; shape [inputs, inputs]."""
    cross: Tensor = torch.zeros(())
    """The discounted sum of xᵀy; shape [inputs, outputs]."""
    slope: Tensor | None = None
    """The solution, or None if it has yet to be computed; shape [inputs, outputs]."""

    @torch.no_grad()
    def update(self, x: Tensor, y: Tensor) -> None:
        """Add the rows `x`, of shape [rows, inputs], with targets `y`, of shape [rows, outputs]."""
        self.gram = FORGETTING_FACTOR * self.gram.to(x) + x.T @ x
        self.cross = FORGETTING_FACTOR * self.cross.to(x) + x.T @ y
        slope = self._solve_ridge()
        self.slope = slope if self.slope is None else self.slope.to(x).copy_(slope)

    @property
    def is_empty(self) -> bool:
        return not self.gram.ndim

    def predict(self, x: Tensor) -> Tensor:
        """Return shape [rows, outputs]. The regression must not be empty."""
        self.slope = (self._solve_ridge() if self.slope is None else self.slope).to(x)
        return x @ self.slope

    def select_inputs(self, is_kept: Tensor) -> None:
        """Restrict the regression to the inputs where the boolean mask `is_kept` is true."""
        if not self.is_empty:
            is_kept = is_kept.to(self.gram.device)
            self.gram, self.cross = self.gram[is_kept][:, is_kept], self.cross[is_kept]
            self.slope = None

    def _solve_ridge(self) -> Tensor:
        ridge = (1e-3 * self.gram.diagonal().mean() + 1e-12).expand(len(self.gram))
        # Unlike `solve`, this does not wait for the device to report singular matrices.
        return torch.linalg.solve_ex(self.gram + ridge.diag(), self.cross).result

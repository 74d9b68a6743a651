"""The numerical equality that every check in gatecut uses."""

from typing import Any

import torch

from exporters.errors import CheckFailed
from exporters.signature import name_outputs

TOLERANCE = 1e-4


def require_equal(expected: Any, actual: Any, check_name: str) -> float:
    """Raise `CheckFailed`, naming `check_name`, unless the outputs agree within `TOLERANCE`.

    `expected` and `actual` are tensors, or nested tuples and dicts of them, matched by order.
    Returns the largest absolute error relative to the largest finite magnitude of its expected
    output. A NaN is a failure, and empty outputs of the same shape are equal.
    """
    references, results = name_outputs(expected), list(name_outputs(actual).values())
    if len(references) != len(results):
        raise CheckFailed(f"{check_name} failed: {len(results)} outputs, not {len(references)}")
    max_error = 0.0
    for (name, a), b in zip(references.items(), results, strict=True):
        if a.shape != b.shape:
            raise CheckFailed(
                f"{check_name} failed: {name} is {list(b.shape)}, not {list(a.shape)}"
            )
        if a.numel() == 0:
            continue
        a, b = a.detach().double(), b.detach().double()
        scale = a.nan_to_num(0, 0, 0).abs().max().clamp_min(torch.finfo(torch.float32).tiny)
        error = float(torch.where(a == b, 0, a - b).abs().max() / scale)
        if not error <= TOLERANCE:
            raise CheckFailed(f"{check_name} failed: {name} is off by {error:.1e} of its scale")
        max_error = max(max_error, error)
    return max_error

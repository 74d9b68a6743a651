"""Reject a data file that would not fit in memory, before it is read."""

from pathlib import Path

import psutil

from exporters.errors import InputError


def require_memory(path: Path, required_bytes: float) -> None:
    """Raise `InputError` if `required_bytes` for `path` exceeds half of the physical memory."""
    limit = psutil.virtual_memory().total / 2
    if required_bytes > limit:
        raise InputError(
            f"{path.name} would take {required_bytes / 1e9:.1f} GB, and the limit is half the "
            f"memory, {limit / 1e9:.1f} GB; stream it through a Dataset (file.py:factory)"
        )

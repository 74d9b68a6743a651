"""Control when the allocator returns freed memory to the operating system."""

import ctypes
import gc
import platform
from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

LARGE_MODEL_BYTES = 3e8
HAS_GLIBC = platform.libc_ver()[0] == "glibc"
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3
"""Parameter numbers of mallopt(3)."""
MAX_MMAP_THRESHOLD = 2**25


@contextmanager
def retain_freed_memory() -> Iterator[None]:
    """Keep up to 1 GB of freed memory, so that a training step does not fault its pages in."""
    _set_malloc_thresholds(trim_threshold=2**30)
    try:
        yield
    finally:
        # glibc's dynamic adjustment cannot be enabled again, so set the values it converges to.
        _set_malloc_thresholds(trim_threshold=2 * MAX_MMAP_THRESHOLD)


def _set_malloc_thresholds(trim_threshold: int) -> None:
    if HAS_GLIBC:
        libc = ctypes.CDLL(None)
        libc.mallopt(M_TRIM_THRESHOLD, trim_threshold)
        libc.mallopt(M_MMAP_THRESHOLD, MAX_MMAP_THRESHOLD)
        libc.malloc_trim(0)


def reclaim_memory(model: nn.Module) -> None:
    """Collect garbage if `model` is large: FX graphs are reference cycles that hold its copies."""
    if sum(weight.nbytes for weight in model.parameters()) > LARGE_MODEL_BYTES:
        gc.collect()
        if HAS_GLIBC:
            ctypes.CDLL(None).malloc_trim(0)

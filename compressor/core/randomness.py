"""Seed and restore the global random generators, which user code also draws from."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def seed_generators(*counters: int) -> None:
    """Seed from the run's position `counters`, so that checkpoints need no generator state."""
    seed = hash(counters) % 2**32
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(seed)


@contextmanager
def fork_random_state() -> Iterator[None]:
    """Enable gradients, and restore the caller's generators and gradient mode on exit."""
    states = random.getstate(), np.random.get_state()
    devices = range(torch.cuda.device_count() if torch.cuda.is_available() else 0)
    try:
        with (
            torch.random.fork_rng(devices, device_type="cuda"),
            torch.enable_grad(),
        ):
            yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])

"""A replacement for `compare_latencies` that returns fixed speed-ups."""

from exporters.latency import Latency


def create_fake_timer(*speedups):
    """The first file has a speed-up of 1, and the last of `speedups` repeats."""
    padded = (1, *speedups, *[speedups[-1]] * 9)
    return lambda runs, *_: [Latency(1, (1, 1), 1, s, (s, s)) for s in padded[: len(runs)]]

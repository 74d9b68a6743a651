"""Time ONNX files against each other, interleaved so that clock drift affects all equally."""

import time
from dataclasses import dataclass

import numpy as np

from exporters.runtime import Session
from exporters.signature import Inputs

MIN_ROUNDS = 15
MIN_ROUNDS_FOR_MEDIAN = 7
"""Sufficient where the median is used without its interval."""
BURST_SECONDS = 0.01
"""The time for which one model runs before the next one does."""
RESAMPLE_COUNT = 1000


@dataclass(frozen=True)
class Latency:
    """One file's timings. Field names are report.json keys."""

    median_ms: float
    median_interval: tuple[float, float]
    p95_ms: float
    speedup: float
    """The median, over the rounds, of the first model's time divided by this model's."""
    speedup_interval: tuple[float, float]
    """A 95% bootstrap interval for `speedup`."""


def compare_latencies(
    runs: list[tuple[Session, Inputs]], seconds: float = 2.0, min_rounds: int = MIN_ROUNDS
) -> list[Latency]:
    """Time each session on its inputs, for at least `seconds` and `min_rounds` rounds."""
    feeds = [(session, session.create_feed(inputs)) for session, inputs in runs]
    rounds: list[list[list[float]]] = []  # round, model, call
    deadline = time.perf_counter() + seconds
    while len(rounds) < min_rounds or time.perf_counter() < deadline:
        rounds.append([_time_burst(session, feed) for session, feed in feeds])

    medians = np.array([[np.median(burst) for burst in bursts] for bursts in rounds])
    resamples = np.random.default_rng(0).integers(len(rounds), size=(RESAMPLE_COUNT, len(rounds)))

    def bootstrap_median(values: np.ndarray) -> tuple[float, float]:
        low, high = np.percentile(np.median(values[resamples], axis=1), [2.5, 97.5]).tolist()
        return low, high

    latencies = []
    for index, model_medians in enumerate(medians.T):
        calls = np.concatenate([bursts[index] for bursts in rounds])
        median_ms, p95_ms = (1000 * np.percentile(calls, [50, 95])).tolist()
        median_interval = bootstrap_median(model_medians * median_ms / np.median(model_medians))
        ratios = medians[:, 0] / model_medians
        speedup = float(np.median(ratios))
        latencies.append(
            Latency(median_ms, median_interval, p95_ms, speedup, bootstrap_median(ratios))
        )
    return latencies


def _time_burst(session: Session, feed: dict[str, np.ndarray]) -> list[float]:
    session.runtime.run(None, feed)  # untimed: the previous model evicted the weights from cache
    durations: list[float] = []
    deadline = time.perf_counter() + BURST_SECONDS
    while (start := time.perf_counter()) < deadline or not durations:
        session.runtime.run(None, feed)
        durations.append(time.perf_counter() - start)
    return durations

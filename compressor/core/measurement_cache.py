"""A cache of timing results, which makes a run with `--epochs` and `--seed` repeatable."""

import hashlib
import json
import os
import platform
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import onnxruntime
import torch

from exporters.kernels import Kernel

type LayerKey = tuple[str, tuple[int, ...], bool, bool]
"""Node name, kernel window, whether it computes one row per example, whether it is factorized."""


def describe_machine() -> dict[str, Any]:
    """Return the hardware and library versions on which timings depend."""
    return {
        "processor": f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}",
        "cores": os.cpu_count(),
        "onnxruntime": onnxruntime.__version__,
        "torch": str(torch.__version__),
    }


def get_cache_directory() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "gatecut"


def compute_digest(*parts: Any) -> str:
    """Hash built-in values. The `repr` of any other class would change with its name."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


@dataclass(frozen=True)
class SpeedupPrediction:
    """The speed-up that a latency table predicts for the machine that recorded it."""

    speedup: float
    machine: dict[str, Any]
    """From `describe_machine` on that machine."""

    def to_report_entry(self) -> dict[str, Any]:
        """Return the value of `prediction` in report.json."""
        return {"speedup": self.speedup, "machine": self.machine}


@dataclass
class LatencyHistory:
    """What a run has derived from its timings so far. Checkpoints store it."""

    layer_fits: dict[LayerKey, tuple[Kernel, list[float] | None]] = field(default_factory=dict)
    """The shape at which each layer was first timed, and the coefficients of `fit_widths`."""
    speedups_by_cost: dict[float, float] = field(default_factory=dict)
    """The speed-ups of whole networks by predicted cost. They calibrate a speed goal's budget."""
    measured_speedups: dict[str, float] = field(default_factory=dict)
    """The speed-up of every network that was timed on this machine, by measurement key."""
    prediction: SpeedupPrediction | None = None


class MeasurementCache:
    """Measurements by key. `entries` is the content of decisions.json.

    `saved` and `history` come from an earlier run or a checkpoint, and are ignored if they were
    measured on another machine.
    """

    def __init__(
        self, saved: dict[str, Any] | None = None, history: LatencyHistory | None = None
    ) -> None:
        self.machine_digest = compute_digest(platform.node(), describe_machine())
        is_same_machine = saved is not None and saved.get("machine") == self.machine_digest
        self.entries: dict[str, Any] = (
            saved if saved and is_same_machine else {"machine": self.machine_digest}
        )
        self.history = history if history and is_same_machine else LatencyHistory()

    def get_or_measure[T](self, key: str, measure: Callable[[], T]) -> T:
        """Return the value under `key`, or store that of `measure`. It must be JSON data."""
        if key not in self.entries:
            self.entries[key] = measure()
        return self.entries[key]

    def get_or_measure_shared[T](self, key: str, measure: Callable[[], T]) -> T:
        """As `get_or_measure`, with a cache on disk that all runs on this machine share."""
        path = get_cache_directory() / self.machine_digest / f"{compute_digest(key)}.json"

        def read_or_measure() -> T:
            with suppress(OSError, ValueError):
                return json.loads(path.read_bytes())
            value = measure()
            with suppress(OSError):  # without a writable cache, the next run measures again
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_text(json.dumps(value))
            return value

        return self.get_or_measure(key, read_or_measure)

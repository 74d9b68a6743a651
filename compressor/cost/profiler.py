"""The source of timings: its interface, and onnxruntime on this machine."""

from pathlib import Path
from typing import Any, Protocol

from compressor.core.measurement_cache import LatencyHistory, MeasurementCache, compute_digest
from compressor.core.settings import Settings
from compressor.cost.projection import BlockSizes
from compressor.graph.network import Network
from exporters import files
from exporters.convert import convert_to_onnx
from exporters.kernels import Kernel, find_block_size, fit_widths
from exporters.latency import MIN_ROUNDS_FOR_MEDIAN, compare_latencies
from exporters.profile import is_layer, profile_operators
from exporters.resizing import resize_batch
from exporters.runtime import Session
from exporters.simplify import apply_runtime_rewrites
from exporters.target import Target

TIMING_SECONDS = 1.5


class LatencySource(Protocol):
    history: LatencyHistory

    def get_block_sizes(self, is_int8: bool = False) -> BlockSizes: ...

    def get_layer_time_fraction(self) -> float:
        """Return the fraction of the dense model's latency that convolutions and products take."""

    def fit_kernel(self, kernel: Kernel, is_int8: bool = False) -> list[float] | None:
        """Return the coefficients of `fit_widths`, or None if they are unknown."""

    def measure_speedup(self, network: Network, cost_fraction: float) -> float:
        """Return the speed-up of `network`, whose predicted latency is `cost_fraction` of dense."""

    def record_final_speedup(self, speedup: float) -> None:
        """Receive the result of `measure_speedup` for the cut that was selected."""


class LatencyProfiler:
    """Measures on this machine. The keys of `measurements` are stored in decisions.json."""

    def __init__(
        self,
        dense: Network,
        dense_onnx: Path | None,
        settings: Settings,
        measurements: MeasurementCache,
    ) -> None:
        self.dense_onnx, self.deployment = dense_onnx, settings.deployment
        self.measurements, self.history = measurements, measurements.history
        self.workload = describe_workload(dense, settings)
        self.inputs = resize_batch(dense.example, self.deployment.batch)
        self.fits: dict[str, list[float]] = {}

    def get_block_sizes(self, is_int8: bool = False) -> BlockSizes:
        def run_measurement(key: str, is_convolution: bool) -> int:
            return self.measurements.get_or_measure_shared(
                key + " in INT8" * is_int8, lambda: find_block_size(is_convolution, is_int8)
            )

        return BlockSizes(
            run_measurement("convolution block", True), run_measurement("matmul block", False)
        )

    def get_layer_time_fraction(self) -> float:
        def run_measurement() -> float:
            assert self.dense_onnx
            times = profile_operators(self.dense_onnx, self.inputs, Target(self.deployment.threads))
            times.pop("SkipLayerNormalization", None)  # the delivered files avoid this fusion
            return sum(time for name, time in times.items() if is_layer(name)) / sum(times.values())

        key = f"share in layers of {compute_digest(self.workload)}"
        return self.measurements.get_or_measure(key, run_measurement)

    def fit_kernel(self, kernel: Kernel, is_int8: bool = False) -> list[float]:
        threads = self.deployment.threads
        self.fits[kernel.key] = self.measurements.get_or_measure_shared(
            f"{kernel.key} on {threads} threads" + " in INT8" * is_int8,
            lambda: fit_widths(kernel, threads, is_int8),
        )
        return self.fits[kernel.key]

    def measure_speedup(self, network: Network, cost_fraction: float) -> float:
        def run_measurement() -> float:
            assert self.dense_onnx
            program, target = network.export_program(), self.deployment.target
            with files.save_temporarily(
                apply_runtime_rewrites(convert_to_onnx(program, self.deployment.opset))
            ) as path:
                runs = [(Session(file, target), self.inputs) for file in (self.dense_onnx, path)]
                return compare_latencies(runs, TIMING_SECONDS, MIN_ROUNDS_FOR_MEDIAN)[1].speedup

        key = f"speed-up of {compute_digest(network.compute_fingerprint(), self.workload)}"
        self.history.measured_speedups[key] = self.measurements.get_or_measure(key, run_measurement)
        return self.history.measured_speedups[key]

    def record_final_speedup(self, speedup: float) -> None:
        """The report uses a new timing of the delivered file instead."""


def describe_workload(network: Network, settings: Settings) -> dict[str, Any]:
    """Return the conditions under which a timing is valid. Latency tables store these keys."""
    deployment = settings.deployment
    return {
        "inputs": [[deployment.batch, *x.shape[1:]] for x in network.example.values()],
        "--threads": deployment.threads,
        "--provider": deployment.provider,
        "model": compute_digest(sorted(list(weight.shape) for weight in network.parameters())),
    }

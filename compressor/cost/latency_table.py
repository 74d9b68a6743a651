"""A latency table: another machine's timings, written by `gatecut latency`."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from compressor.core.measurement_cache import LatencyHistory, SpeedupPrediction, describe_machine
from compressor.cost.profiler import LatencyProfiler
from compressor.cost.projection import BlockSizes
from compressor.graph.network import Network
from exporters.errors import InputError, wrap_input_errors
from exporters.kernels import Kernel

TABLE_FORMAT = 1


def serialize_table(profiler: LatencyProfiler, speedups: dict[float, float]) -> dict[str, Any]:
    """`speedups` maps predicted fractions of the dense latency to measured speed-ups."""
    block_sizes = profiler.get_block_sizes()
    return {
        "format": TABLE_FORMAT,
        "machine": describe_machine(),
        "identity": profiler.workload,
        "blocks": {"convolution": block_sizes.convolution, "matmul": block_sizes.matmul},
        "share_in_layers": profiler.get_layer_time_fraction(),
        "fits": profiler.fits,
        "ladder": sorted(speedups.items()),
    }


class LatencyTable:
    """The `LatencySource` that reads the table at `path`. It holds float32 timings only."""

    def __init__(self, path: Path, workload: dict[str, Any], history: LatencyHistory) -> None:
        self.history = history
        with wrap_input_errors(f"{path.name} is not a table from `gatecut latency`"):
            table = json.loads(path.read_bytes())
            if table["format"] > TABLE_FORMAT:
                raise InputError(f"{path.name} is from a later gatecut: upgrade to read it")
            for name, actual in workload.items():
                if (recorded := table["identity"][name]) != actual:
                    raise InputError(
                        f"{path.name} was recorded for {name} {recorded}, not {actual}"
                    )
            self.machine, self.fits = table["machine"], table["fits"]
            self.block_sizes = BlockSizes(table["blocks"]["convolution"], table["blocks"]["matmul"])
            self.layer_time_fraction = float(table["share_in_layers"])
            self.cost_fractions, self.speedups = np.array(table["ladder"], float).T

    def get_block_sizes(self, is_int8: bool = False) -> BlockSizes:
        return self.block_sizes

    def get_layer_time_fraction(self) -> float:
        return self.layer_time_fraction

    def fit_kernel(self, kernel: Kernel, is_int8: bool = False) -> list[float] | None:
        """Return None for a shape that only a cut creates, such as a new last layer's."""
        return self.fits.get(kernel.key)

    def measure_speedup(self, network: Network, cost_fraction: float) -> float:
        return 1 / float(np.interp(cost_fraction, self.cost_fractions, 1 / self.speedups))

    def record_final_speedup(self, speedup: float) -> None:
        self.history.prediction = SpeedupPrediction(speedup, self.machine)

"""Predict the latency in onnxruntime at any widths, from layers that are timed at a few."""

import math
from collections.abc import Iterator

import numpy as np

from compressor.analysis.slots import Axis
from compressor.analysis.trace import MacCount
from compressor.analysis.units import Analysis
from compressor.cost.polynomial import CostPolynomial, CostTerm
from compressor.cost.profiler import LatencySource
from compressor.graph.factors import INNER_SUFFIX
from compressor.graph.network import DROPOUT_OPERATORS, Network
from compressor.graph.nodes import VIEW_OPERATORS, get_argument, get_operator_name
from exporters.kernels import Kernel

FREE_OPERATORS = {*VIEW_OPERATORS, *DROPOUT_OPERATORS, "batch_norm", "relu", "hardtanh"}
"""Views, and the operators that onnxruntime fuses into the preceding layer."""
NODE_OVERHEAD_IN_ELEMENTS = 2000
LAYER_TIME_FRACTION_RANGE = (0.1, 0.97)


class LatencyModel:
    """The cost model in seconds. A layer with i inputs and o outputs takes a + b·i + c·o + d·i·o.

    The time that the `dense` model spends outside layers is distributed over the other nodes, in
    proportion to their tensor sizes. With `is_int8`, layers are timed with their integer kernels.
    """

    def __init__(
        self, dense: Analysis, latency_source: LatencySource, batch_size: int, is_int8: bool = False
    ) -> None:
        self.latency_source, self.batch_size, self.is_int8 = latency_source, batch_size, is_int8
        self.block_sizes = latency_source.get_block_sizes(is_int8)
        timed_seconds, timed_macs = 0.0, 0
        for mac_count in dense.trace.mac_counts:
            if (kernel := self._get_kernel(dense, mac_count)) and (
                fit := latency_source.fit_kernel(kernel)
            ):
                timed_seconds, timed_macs = timed_seconds + sum(fit), timed_macs + mac_count.macs
        self.seconds_per_mac = timed_seconds / timed_macs if timed_macs else 1e-10

        layer_seconds = self.seconds_per_mac * sum(
            mac_count.macs for mac_count in dense.trace.mac_counts
        )
        layer_fraction = float(
            np.clip(latency_source.get_layer_time_fraction(), *LAYER_TIME_FRACTION_RANGE)
        )
        other_seconds = layer_seconds * (1 - layer_fraction) / layer_fraction
        element_count = sum(term.amount for term in self._list_other_terms(dense, 1.0))
        self.seconds_per_element = other_seconds / (element_count or 1)
        self.dense_cost = self.predict_cost(dense).total

    def predict_cost(self, analysis: Analysis) -> CostPolynomial:
        other_terms = self._list_other_terms(analysis, self.seconds_per_element)
        return CostPolynomial(analysis, [*self._list_layer_terms(analysis), *other_terms])

    def measure_speedup(self, network: Network, predicted_cost: float) -> float:
        """Return the float32 speed-up of `network` over the dense file."""
        return self.latency_source.measure_speedup(network, predicted_cost / self.dense_cost)

    def _get_fit(self, mac_count: MacCount, kernel: Kernel) -> tuple[Kernel, list[float] | None]:
        """Return the kernel at which the layer was timed, and its coefficients.

        A layer is timed again after a change other than of its widths: when it is factorized,
        skips tokens or has another resolution.
        """
        fits = self.latency_source.history.layer_fits
        is_factorized = mac_count.node.all_input_nodes[0].name.endswith(INNER_SUFFIX)
        key = (
            mac_count.node.name,
            kernel.window,
            kernel.batch_size == self.batch_size,
            is_factorized,
        )
        if key not in fits or fits[key][0].output_size != kernel.output_size:
            fits[key] = kernel, self.latency_source.fit_kernel(kernel, self.is_int8)
        return fits[key]

    def _list_layer_terms(self, analysis: Analysis) -> Iterator[CostTerm]:
        for mac_count in analysis.trace.mac_counts:
            kernel = self._get_kernel(analysis, mac_count)
            timed, coefficients = self._get_fit(mac_count, kernel) if kernel else (None, None)
            if not (kernel and timed and coefficients):
                yield CostTerm(
                    mac_count.node, self.seconds_per_mac * mac_count.macs, mac_count.axes
                )
                continue
            a, b, c, d = coefficients
            i, o = kernel.input_width / timed.input_width, kernel.output_width / timed.output_width
            if timed.groups > 1:
                yield CostTerm(
                    mac_count.node, d * o * i * timed.groups / kernel.groups, mac_count.axes
                )
                continue
            *rows, outputs, inputs = mac_count.axes[:3] if kernel.window else mac_count.axes
            parts: list[tuple[float, list[Axis]]] = [
                (a, []),
                (b * i, [inputs]),
                (c * o, [outputs]),
                (d * i * o, [inputs, outputs]),
            ]
            for seconds, axes in parts:
                yield CostTerm(
                    mac_count.node, seconds * kernel.batch_size / timed.batch_size, [*rows, *axes]
                )

    def _list_other_terms(self, analysis: Analysis, element_cost: float) -> Iterator[CostTerm]:
        trace = analysis.trace
        layers = {mac_count.node for mac_count in trace.mac_counts}
        for node in analysis.network.graph.nodes:
            name = get_operator_name(node)
            if not name or name in FREE_OPERATORS or node in layers:
                continue
            yield CostTerm(node, element_cost * NODE_OVERHEAD_IN_ELEMENTS, [])
            # Stored tensors do not count: a lookup reads few rows of its table.
            computed = [x for x in (node, *node.all_input_nodes) if x.op != "get_attr"]
            if tensors := [x for x in computed if isinstance(trace.shapes[x], tuple)]:
                largest = max(tensors, key=lambda x: trace.shapes[x].numel())
                elements = (
                    trace.shapes[largest].numel()
                    * self.batch_size
                    / analysis.network.example_batch_size
                )
                yield CostTerm(node, element_cost * elements, trace.layouts[largest])

    def _get_kernel(self, analysis: Analysis, mac_count: MacCount) -> Kernel | None:
        """Return None for a layer whose time is estimated from its MACs alone."""
        node, shapes, name = (
            mac_count.node,
            analysis.trace.shapes,
            get_operator_name(mac_count.node),
        )

        def scale_to_batch(row_count: int) -> int:
            return max(row_count * self.batch_size // analysis.network.example_batch_size, 1)

        if mac_count.axes and name in ("linear", "addmm"):
            *rows, outputs, inputs = map(len, mac_count.axes)
            return Kernel(inputs, outputs, scale_to_batch(math.prod(rows)))
        if not mac_count.axes or name not in ("conv1d", "conv2d", "conv3d"):
            return None
        outputs, inputs_per_group, *window = shapes[get_argument(node, "weight")]
        groups = get_argument(node, "groups")
        return Kernel(
            input_width=inputs_per_group * groups,
            output_width=outputs,
            batch_size=scale_to_batch(shapes[node][0]),
            output_size=tuple(shapes[node][2:]),
            window=tuple(window),
            stride=tuple(np.resize(get_argument(node, "stride"), len(window)).tolist()),
            groups=groups,
        )

"""Time single layers in onnxruntime, and measure the channel block size of its kernels."""

import math
from collections import defaultdict
from dataclasses import dataclass, replace

import numpy as np
import onnx
from onnx import helper, numpy_helper

from exporters.profile import is_layer, profile_nodes
from exporters.target import Target

RUN_COUNT = 9
BLOCK_SIZES = (4, 8, 16, 32)
BLOCK_TIMING_COUNT = 5
BLOCK_TOLERANCE = 1.12
"""The ratio to the best time per channel up to which a width counts as aligned."""


@dataclass(frozen=True)
class Kernel:
    """A convolution or, with an empty `window`, a matrix product of `batch_size` rows."""

    input_width: int
    output_width: int
    batch_size: int
    output_size: tuple[int, ...] = ()
    """The spatial size of the output."""
    window: tuple[int, ...] = ()
    stride: tuple[int, ...] = ()
    groups: int = 1

    @property
    def key(self) -> str:
        """The kernel's name in latency tables and measurement caches, which is a stored format."""
        return (
            f"Kernel(inputs={self.input_width}, outputs={self.output_width}, "
            f"batch={self.batch_size}, size={self.output_size}, window={self.window}, "
            f"stride={self.stride}, groups={self.groups})"
        )


def time_kernels(kernels: list[Kernel], threads: int, is_int8: bool = False) -> list[float]:
    """Return the median seconds of each kernel, excluding the layout conversions around it."""
    graph = onnx.GraphProto(name="kernels")
    for index, kernel in enumerate(kernels):
        _add_kernel(graph, kernel, index, is_int8)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=9)
    microseconds = defaultdict(list)
    for event in profile_nodes(model.SerializeToString(), None, Target(threads), RUN_COUNT):
        if is_layer(event["args"]["op_name"]):
            microseconds[int(event["name"].split("_")[1])].append(event["dur"])
    return [max(float(np.median(microseconds[i])), 1.0) * 1e-6 for i in range(len(kernels))]


def fit_widths(kernel: Kernel, threads: int, is_int8: bool = False) -> list[float]:
    """Fit seconds = a + b·i + c·o + d·i·o, and return [a, b, c, d].

    `i` and `o` are the input and output widths as fractions of those of `kernel`.
    """
    if kernel.groups > 1:
        return [0.0, 0.0, 0.0, *time_kernels([kernel], threads, is_int8)]

    def list_widths(width: int) -> list[int]:
        aligned_quarter = min(width, 16 * math.ceil(width / 64))
        return sorted({width, aligned_quarter})

    corners = [
        replace(kernel, input_width=inputs, output_width=outputs)
        for inputs in list_widths(kernel.input_width)
        for outputs in list_widths(kernel.output_width)
    ]
    seconds = time_kernels(corners, threads, is_int8)
    fractions = [
        (k.input_width / kernel.input_width, k.output_width / kernel.output_width) for k in corners
    ]
    design = np.array([[1, i, o, i * o] for i, o in fractions])
    terms = {1: [3], 2: [3, 0], 4: [3, 0, 1, 2]}[len(corners)]
    # Timing noise must not make a wider layer look faster, so negative terms are removed.
    while (solution := np.linalg.lstsq(design[:, terms], seconds)[0]).min() < 0:
        terms.pop(int(solution.argmin()))
    coefficients = np.zeros(4)
    coefficients[terms] = solution
    return coefficients.tolist()


def find_block_size(is_convolution: bool, is_int8: bool = False) -> int:
    """Return the smallest width increment at which the time per channel is near its minimum."""
    kernels = [
        Kernel(64, 32 + block_size, 1, (28, 28), (3, 3), (1, 1))
        if is_convolution
        else Kernel(512, 32 + block_size, 512)
        for block_size in BLOCK_SIZES
    ]
    timings = [time_kernels(kernels, 1, is_int8) for _ in range(BLOCK_TIMING_COUNT)]
    per_channel = np.min(timings, axis=0) / [kernel.output_width for kernel in kernels]
    return BLOCK_SIZES[int(np.argmax(per_channel <= BLOCK_TOLERANCE * per_channel.min()))]


def _add_kernel(graph: onnx.GraphProto, kernel: Kernel, index: int, is_int8: bool) -> None:
    """Add one node named `y_{index}`, with a graph input and output of its own."""

    def add_constant(name: str, array: np.ndarray) -> str:
        graph.initializer.append(numpy_helper.from_array(array, f"{name}_{index}"))
        return f"{name}_{index}"

    input_name, output_name = f"x_{index}", f"y_{index}"
    operator, attributes, weight_shape = "MatMul", {}, [kernel.input_width, kernel.output_width]
    if kernel.window:
        operator, attributes = "Conv", {"strides": kernel.stride, "group": kernel.groups}
        weight_shape = [kernel.output_width, kernel.input_width // kernel.groups, *kernel.window]
    weight = add_constant("weight", np.ones(weight_shape, np.int8 if is_int8 else np.float32))
    operands, element_type = [input_name, weight], onnx.TensorProto.FLOAT
    if is_int8:
        scale = add_constant("scale", np.array(1, np.float32))
        activation = [scale, add_constant("zero_point", np.array(128, np.uint8))]
        symmetric = [scale, add_constant("weight_zero_point", np.array(0, np.int8))]
        operands = [input_name, *activation, weight, *symmetric, *activation]
        operator, element_type = f"QLinear{operator}", onnx.TensorProto.UINT8

    geometry = zip(kernel.output_size, kernel.stride, kernel.window, strict=True)
    input_size = [(size - 1) * stride + window for size, stride, window in geometry]
    input_shape = [kernel.batch_size, kernel.input_width, *input_size]
    node = helper.make_node(operator, operands, [output_name], output_name)
    node.attribute.extend(helper.make_attribute(*item) for item in attributes.items())
    graph.node.append(node)
    graph.input.append(helper.make_tensor_value_info(input_name, element_type, input_shape))
    graph.output.append(helper.make_tensor_value_info(output_name, element_type, None))

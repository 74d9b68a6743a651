"""Round convolution weights so that the rounding errors of each filter cancel.

Neighboring pixels are strongly correlated, so a filter's output error depends mostly on the sum of
its weights' errors. Nearest rounding lets that sum grow with the square root of the filter's size.
"""

import numpy as np
import onnx_ir

from exporters.files import get_initializers


def balance_rounding_errors(quantized: onnx_ir.Model, source: onnx_ir.Model, limit: int) -> None:
    """Round the convolution weights of `source` again, for the scales in `quantized`.

    Codes stay within ±`limit`. onnxruntime stores a weight W as `W_quantized` and `W_scale`.
    """
    initializers = quantized.graph.initializers
    tensors = get_initializers(quantized)
    for name, weight in get_initializers(source).items():
        codes, scales = tensors.get(f"{name}_quantized"), tensors.get(f"{name}_scale")
        if codes is None or scales is None or len(weight.shape) < 3 or codes.shape != weight.shape:
            continue
        if scales.size == weight.shape[0] and codes.dtype == onnx_ir.DataType.INT8:
            array = weight.numpy()
            values = array.reshape(*array.shape[:2], -1) / scales.numpy().reshape(-1, 1, 1)
            rounded = round_with_zero_sum(values).clip(-limit, limit).astype(np.int8)
            tensor = onnx_ir.tensor(rounded.reshape(array.shape), name=codes.name)
            initializers[f"{name}_quantized"].const_value = tensor


def round_with_zero_sum(values: np.ndarray) -> np.ndarray:
    """Round each entry up or down, so that sums along the last axis are off by at most 0.5.

    The entries with the largest fractional parts are rounded up, which minimizes the squared error.
    """
    floors = np.floor(values)
    fractions = values - floors
    ranks = (-fractions).argsort(axis=-1, kind="stable").argsort(axis=-1)
    return floors + (ranks < fractions.sum(axis=-1, keepdims=True).round())

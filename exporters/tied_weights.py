"""Store a tied weight once, where constant folding has stored it again, transposed or not."""

from collections import defaultdict

import numpy as np
import onnx_ir

from exporters.files import add_initializer, get_initializers

TIED_SUFFIX = ".tied"
MIN_ELEMENTS = 256
"""A smaller initializer takes about as many bytes as the node that would replace it."""


def deduplicate_tied_weights(model: onnx_ir.Model) -> None:
    """Replace each initializer that equals an earlier one, or its transpose, by a reference.

    onnxruntime folds the `Transpose` when it loads the file, so it runs the same kernels.
    """
    graph = model.graph
    originals: dict[object, list[tuple[onnx_ir.Value, np.ndarray]]] = defaultdict(list)
    for value in list(graph.initializers.values()):
        tensor = value.const_value
        if tensor is None or tensor.size < MIN_ELEMENTS or value.is_graph_output():
            continue
        array = tensor.numpy()
        candidates = originals[tensor.dtype, tensor.size]
        for original, original_array in candidates:
            if _are_equal(array, original_array):
                value.replace_all_uses_with(original)
            elif array.ndim == 2 and _are_equal(array, original_array.T):
                transposed = onnx_ir.val(f"{value.name}{TIED_SUFFIX}", tensor.dtype, value.shape)
                node = onnx_ir.node("Transpose", [original], {"perm": [1, 0]}, outputs=[transposed])
                graph.insert_before(graph[0], node)
                value.replace_all_uses_with(transposed)
            else:
                continue
            del graph.initializers[str(value.name)]
            break
        else:
            candidates.append((value, array))


def fold_tied_transposes(model: onnx_ir.Model) -> None:
    """Store each transposed tied weight separately again, as quantization needs it."""
    initializers = get_initializers(model)
    for node in list(model.graph):
        source, value = node.inputs[0] if node.inputs else None, node.outputs[0]
        if str(value.name).endswith(TIED_SUFFIX) and source and source.name in initializers:
            array = np.ascontiguousarray(initializers[source.name].numpy().T)
            name = str(value.name).removesuffix(TIED_SUFFIX)
            value.replace_all_uses_with(add_initializer(model, name, array))
            model.graph.remove(node, safe=True)


def _are_equal(a: np.ndarray, b: np.ndarray) -> bool:
    """Compare the first row before the rest, which rejects unrelated weights quickly."""
    return a.shape == b.shape and np.array_equal(a[0], b[0]) and np.array_equal(a, b)

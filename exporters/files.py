"""Save ONNX models: one file, or two if the weights exceed protobuf's size limit."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import onnx_ir

MAX_INLINE_BYTES = 2_000_000_000


def get_initializers(model: onnx_ir.Model) -> dict[str, onnx_ir.TensorProtocol]:
    """Return the main graph's stored tensors by name."""
    initializers = model.graph.initializers.items()
    return {
        name: value.const_value for name, value in initializers if value.const_value is not None
    }


def add_initializer(model: onnx_ir.Model, name: str, array: np.ndarray) -> onnx_ir.Value:
    """Store `array` in the main graph under `name`, and return its value."""
    value = onnx_ir.val(name, const_value=onnx_ir.tensor(array, name=name))
    model.graph.register_initializer(value)
    return value


def needs_external_data(model: onnx_ir.Model) -> bool:
    """Whether the weights need an external data file."""
    return sum(tensor.nbytes for tensor in get_initializers(model).values()) > MAX_INLINE_BYTES


def get_external_data_path(path: Path) -> Path:
    """Return the path of the weights file that accompanies a large model at `path`."""
    return path.with_name(f"{path.name}.data")


def get_total_size(path: Path) -> int:
    """Return the size in bytes of the model at `path`, including its external data."""
    return sum(
        part.stat().st_size for part in (path, get_external_data_path(path)) if part.exists()
    )


def save_model(model: onnx_ir.Model, path: Path) -> None:
    """Write `model` to `path`, with an external data file if it is large."""
    data_filename = get_external_data_path(path).name if needs_external_data(model) else None
    onnx_ir.save(model, path, "protobuf", external_data=data_filename, size_threshold_bytes=1024)


def move_model(source: Path, destination: Path) -> None:
    """Move a model and its external data. The filenames must be equal: the model stores one."""
    if get_external_data_path(source).exists():
        get_external_data_path(source).replace(get_external_data_path(destination))
    else:
        get_external_data_path(destination).unlink(missing_ok=True)
    source.replace(destination)


@contextmanager
def save_temporarily(
    model: onnx_ir.Model, name: str = "m.onnx", parent: Path | None = None
) -> Iterator[Path]:
    """Yield the path of `model`, saved as `name` in a temporary directory under `parent`."""
    with tempfile.TemporaryDirectory(dir=parent, prefix=".partial-") as directory:
        save_model(model, path := Path(directory, name))
        del model
        yield path

"""Write an ONNX file only if onnxruntime shows that it equals its model."""

import os
from pathlib import Path

import onnx_ir
from torch import nn

from exporters import files
from exporters.capture import capture_model
from exporters.convert import DEFAULT_OPSET, convert_to_onnx, finalize_model
from exporters.errors import CheckFailed, wrap_input_errors, wrap_library_errors
from exporters.parity import require_equal
from exporters.program import FixedBatchError, Program
from exporters.resizing import get_batch_size, list_shape_variations
from exporters.runtime import Session
from exporters.signature import Example, Inputs
from exporters.simplify import simplify_model
from exporters.sparse import pack_zeros


@wrap_library_errors()
def export(
    model: nn.Module,
    example: Example,
    path: str | os.PathLike[str],
    *,
    opset: int = DEFAULT_OPSET,
    dynamic_size: bool = False,
    metadata: dict[str, str] | None = None,
) -> float:
    """Export `model` to a simplified float32 ONNX file that is verified in onnxruntime.

    Args:
        model: The model, which is not modified.
        example: The arguments of `forward`, with tensors of shape `[batch, ...]`.
        path: The file to write. It is left untouched if verification fails.
        opset: The ONNX operator set version.
        dynamic_size: Make the height and width of image inputs dynamic.
        metadata: Entries for the file's `metadata_props`.

    Returns:
        The largest absolute error, relative to the largest magnitude of its output.
    """
    program = capture_model(model, example, dynamic_size=dynamic_size)
    return write_verified(program, Path(path), opset, metadata or {})


def write_verified(
    program: Program, path: Path, opset: int, metadata: dict[str, str], is_sparse: bool = False
) -> float:
    """Write `program` to `path` if the file passes `verify_onnx_file`, and return its error.

    With `is_sparse`, weights that contain many zeros are stored packed.
    """
    model = finalize_model(simplify_model(convert_to_onnx(program, opset)))
    model.metadata_props.update(metadata)
    if is_sparse:
        model = onnx_ir.from_proto(pack_zeros(onnx_ir.to_proto(model)))
    path.parent.mkdir(parents=True, exist_ok=True)
    with files.save_temporarily(model, path.name, parent=path.parent) as temporary_path:
        del model
        error = verify_onnx_file(program, temporary_path)
        files.move_model(temporary_path, path)
    return error


def verify_onnx_file(program: Program, onnx_file: Path) -> float:
    """Compare `onnx_file` with the program's model at several shapes; return the largest error."""
    session = Session(onnx_file, minimize_memory=True)
    errors = []
    for inputs in list_shape_variations(
        program.example, program.dynamic_axes, session.size_constraints
    ):
        shapes = ", ".join(f"{name} {list(x.shape)}" for name, x in inputs.items())
        with wrap_input_errors(f"the model must accept any batch size, but fails on {shapes}"):
            expected = program.compute_reference_outputs(inputs)
        try:
            errors.append(require_equal(expected, session(inputs), "model = ONNX"))
        except CheckFailed as error:
            # torch.export assumes that a dynamic size is at least 2, and records no guard for that.
            if get_batch_size(inputs) == 1 and _differs_only_at_batch_one(program, inputs):
                raise FixedBatchError(
                    "the model takes a different code path at batch size 1 than at larger batch "
                    "sizes, which one graph cannot represent"
                ) from error
            raise
    return max(errors)


def _differs_only_at_batch_one(program: Program, inputs: Inputs) -> bool:
    return program.is_exact_on(program.example) and not program.is_exact_on(inputs)

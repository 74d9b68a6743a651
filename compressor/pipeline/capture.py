"""Capture and analyze the dense model, and export it as the baseline."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import onnx_ir
from torch import nn

from compressor.analysis.units import Analysis, matches_pattern
from compressor.core.settings import Settings
from compressor.core.settings.goal import parse_layer_penalty
from compressor.core.settings.training import parse_pair
from compressor.graph.lowering import lower_program
from compressor.graph.network import Network
from compressor.graph.unused_tokens import skip_unused_tokens
from exporters import files
from exporters.capture import capture_model
from exporters.constraints import get_shapes, require_constraints
from exporters.convert import convert_to_onnx, finalize_model
from exporters.errors import InputError, wrap_input_errors
from exporters.latency import MIN_ROUNDS_FOR_MEDIAN, compare_latencies
from exporters.profile import require_provider
from exporters.program import Program
from exporters.resizing import resize_batch, resize_length
from exporters.runtime import Session
from exporters.signature import Inputs
from exporters.simplify import simplify_model, summarize_workload
from exporters.verified import verify_onnx_file

DEFAULT_SEQUENCE_LENGTH = 64


def export_dense(program: Program, path: Path, settings: Settings) -> float:
    """Write the baseline file to `path`, verify it, and return its largest relative error."""
    files.save_model(finalize_model(convert_to_onnx(program, settings.deployment.opset)), path)
    require_provider(path, program.example, settings.deployment.target)
    return verify_onnx_file(program, path)


def measure_exact_speedup(original: Network, dense_onnx: Path, settings: Settings) -> float | None:
    """Return the speedup from lossless rewrites alone, or `None` for a model above 2 GB."""
    if files.get_external_data_path(dense_onnx).exists():
        return None
    deployment = settings.deployment
    optimized = skip_unused_tokens(original)
    if optimized is original:
        model = onnx_ir.load(dense_onnx)
    else:
        model = convert_to_onnx(optimized.export_program(), deployment.opset)
    dense_workload = summarize_workload(model)
    model = simplify_model(model)
    if optimized is original and summarize_workload(model) == dense_workload:
        return 1.0  # A measurement would report only its noise.
    inputs = resize_batch(original.example, deployment.batch)
    with files.save_temporarily(model) as path:
        runs = [(Session(file, deployment.target), inputs) for file in (dense_onnx, path)]
        return compare_latencies(runs, 0.5, MIN_ROUNDS_FOR_MEDIAN)[1].speedup


def analyze_model(
    model: nn.Module, example: Inputs, settings: Settings
) -> tuple[Program, Analysis]:
    """Capture `model`, and analyze its channels at the sequence length of the deployment."""
    program = capture_model(model, example, dynamic_size=settings.deployment.dynamic_size)
    has_tokens = not any(x.is_floating_point() for x in example.values())
    if settings.deployment.length:
        with wrap_input_errors(f"the model does not run at --length {settings.deployment.length}"):
            program = _resize_example(program, settings.deployment.length)
    elif has_tokens:
        with suppress(IndexError, RuntimeError, InputError):  # The model's limit may be lower.
            program = _resize_example(program, DEFAULT_SEQUENCE_LENGTH)
    network = lower_program(program)
    require_layers(network, "--keep", list(settings.transforms.keep))
    require_layers(
        network, "--layer-penalty", [parse_layer_penalty(p)[0] for p in settings.goal.layer_penalty]
    )
    require_layers(network, "--pair", [parse_pair(pair)[0] for pair in settings.training.pair])
    return program, Analysis(network, settings.transforms.keep)


def require_layers(network: Network, option: str, patterns: list[str]) -> None:
    """Raise `InputError`, naming `option`, if one of `patterns` matches no layer."""
    for pattern in patterns:
        if not any(matches_pattern(name, pattern) for name in network.get_tensors()):
            raise InputError(f"{option} {pattern} matches no layer; `gatecut inspect` lists them")


def _resize_example(program: Program, length: int) -> Program:
    """Return `program` with an example of `length`; raise if that length is invalid."""
    example = resize_length(program.example, program.dynamic_axes, length)
    require_constraints(program.size_constraints, get_shapes(example))
    program.compute_reference_outputs(example)
    return replace(program, example=example)

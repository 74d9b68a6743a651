"""Per-node timings and provider assignments, from onnxruntime's profiler."""

import json
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

from exporters.errors import InputError
from exporters.runtime import Session, resolve_provider
from exporters.signature import Inputs
from exporters.target import CPU, Target

LAYER_OPERATORS = ("Conv", "MatMul", "Gemm")


def is_layer(operator: str) -> bool:
    """Whether `operator` is a convolution or a product, in a plain, fused or recurrent form."""
    return any(name in operator for name in (*LAYER_OPERATORS, "LSTM", "GRU", "Attention"))


def profile_nodes(
    model: Path | bytes, inputs: Inputs | None, target: Target, run_count: int
) -> list[Any]:
    """Return one trace event for each node and run. Its `dur` is in microseconds."""
    with tempfile.TemporaryDirectory() as directory:
        session = Session(model, target, profile=Path(directory, "profile"))
        feed = session.create_feed(inputs or session.create_dummy_inputs(batch_size=1, length=1))
        for _ in range(run_count):
            session.runtime.run(None, feed)
        events = json.loads(Path(session.runtime.end_profiling()).read_bytes())
    return [event for event in events if "op_name" in event.get("args", {})]


def require_provider(model: Path, inputs: Inputs | None, target: Target) -> None:
    """Raise `InputError` if a layer falls back to the CPU, which onnxruntime does silently."""
    if (provider := resolve_provider(target.provider)) == CPU:
        return
    nodes = [event["args"] for event in profile_nodes(model, inputs, target, run_count=1)]
    cpu_operators = [node["op_name"] for node in nodes if node["provider"] == CPU]
    cpu_layers = list(filter(is_layer, cpu_operators))
    if cpu_layers or len(cpu_operators) == len(nodes):
        operator = (cpu_layers or cpu_operators)[0]
        raise InputError(f"{provider} leaves {operator} in {model.name} to the CPU")


def profile_operators(model: Path, inputs: Inputs, target: Target) -> dict[str, float]:
    """Return each operator's fraction of the time, in descending order, from the fastest runs."""
    fastest: dict[tuple[str, str], float] = {}
    for event in profile_nodes(model, inputs, target, run_count=3):
        key = event["args"]["op_name"], event["name"]
        fastest[key] = min(fastest.get(key, event["dur"]), event["dur"])
    totals = Counter[str]()
    for (operator, _), microseconds in fastest.items():
        totals[operator] += int(microseconds) + 1
    return {operator: total / totals.total() for operator, total in totals.most_common()}

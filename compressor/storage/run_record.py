"""A run's state other than its networks. Checkpoints and state.safetensors store it."""

from dataclasses import dataclass, field
from typing import Any

from compressor.core.measurement_cache import SpeedupPrediction
from compressor.core.metadata import ModelMetadata
from compressor.search.rounds import Round
from exporters.signature import ForwardSignature


@dataclass(kw_only=True)
class RunRecord:
    data_sources: dict[str, str]
    """The source of each split that a later command can open again, by split name."""
    data_version: int
    """The version of the rules by which the data was read and split."""
    data_generator_state: str | None = None
    """torch's generator state before the data was read, in hex: a factory may draw from it."""
    signature: ForwardSignature
    metadata: ModelMetadata
    task: dict[str, Any]
    """From `TaskSpec.to_record`."""
    is_flip_invariant: bool
    """Whether training may flip images horizontally."""
    notes: list[str]
    """Remarks for the report."""
    dense_size: dict[str, Any]
    """The original model's MACs, parameters and layer shapes, as report.json has them."""
    frozen_layers: dict[str, str]
    """The reason why each layer cannot be cut, by layer name."""
    identity: dict[str, str]
    """The options, and digests of the model and the data, that `--resume` compares."""
    dense_onnx_error: float | None = None
    """The relative error between the original model and dense.onnx."""
    exact_speedup: float | None = None
    """The speed-up from graph rewrites alone."""
    rounds: list[Round] = field(default_factory=list)
    progress: float = 0.0
    """The fraction of the training budget that `gatecut train` spent."""
    step_count: int | None = 0
    """The number of optimizer steps in all stages, or None if it was not recorded."""
    speedups_tried: list[float] = field(default_factory=list)
    prediction: SpeedupPrediction | None = None

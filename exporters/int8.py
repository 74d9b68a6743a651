"""INT8 through onnxruntime's quantizer: find the fastest variant that is accurate enough."""

import itertools
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import onnx
import onnx_ir
from onnxruntime import quantization

from exporters import files
from exporters.errors import summarize_error
from exporters.int8_rewrites import pad_input_channels, quantize_embeddings
from exporters.latency import MIN_ROUNDS_FOR_MEDIAN, compare_latencies
from exporters.profile import LAYER_OPERATORS
from exporters.rounding import balance_rounding_errors
from exporters.runtime import Session
from exporters.signature import Inputs
from exporters.target import Target
from exporters.tied_weights import fold_tied_transposes

GROUP_COUNT = 8
"""Sensitivity is measured for groups of layers, as each measurement quantizes the model."""
FLOAT_GROUP_COUNTS = (1, 2, 4)
SENSITIVITY_BATCH_COUNT = 4
MIN_SPEEDUP = 1.05
# Without VNNI, products of 8-bit activations and 8-bit weights can saturate. 7-bit weights cannot.
MAX_CODE = 64
WEIGHT_OPTIONS = {
    "per_channel": True,
    "reduce_range": True,
    "weight_type": quantization.QuantType.QInt8,
}


class QuantizationError(RuntimeError):
    """onnxruntime cannot quantize the model, or cannot run the result."""


@dataclass(frozen=True)
class QuantizationVariant:
    is_static: bool
    pads_channels: bool = False
    float_nodes: tuple[str, ...] = ()
    """The names of the nodes that stay in float32."""


class Quantizer:
    """Writes and compares INT8 variants of the ONNX file `source`, inside `workspace`."""

    def __init__(self, source: Path, calibration_inputs: list[Inputs], workspace: Path) -> None:
        self.source, self.calibration_inputs, self.workspace = source, calibration_inputs, workspace
        model = onnx_ir.load(source)
        self.metadata = dict(model.metadata_props)
        self._paths: dict[QuantizationVariant, Path] = {}
        fold_tied_transposes(model)
        self.operators = {str(node.name): node.op_type for node in model.graph}
        self._unpadded_source = workspace / "unpadded.onnx"
        files.save_model(model, self._unpadded_source)
        self._padded_source: Path | None = None
        if pad_input_channels(model):
            self._padded_source = workspace / "padded.onnx"
            files.save_model(model, self._padded_source)

    def find_best_variant(
        self, inputs: Inputs, target: Target, is_accurate: Callable[[Path], bool]
    ) -> QuantizationVariant | None:
        """Return None if no variant is both accurate and faster than float32 on `inputs`."""

        def measure_speedups(variants: list[QuantizationVariant]) -> list[float]:
            paths = [self.source, *map(self.get_file, variants)]
            runs = [(Session(path, target), inputs) for path in paths]
            return [each.speedup for each in compare_latencies(runs, 1, MIN_ROUNDS_FOR_MEDIAN)[1:]]

        variants = self._list_full_variants()
        speedups = dict(zip(variants, measure_speedups(variants), strict=True))
        variants.sort(key=speedups.__getitem__, reverse=True)
        # Padding changes no result, so only the faster static variant is scored.
        fastest_by_kind = {variant.is_static: variant for variant in reversed(variants)}
        best, best_speedup = None, MIN_SPEEDUP
        for full in (variant for variant in variants if variant in fastest_by_kind.values()):
            for variant in itertools.chain([full], self._list_partial_variants(full, is_accurate)):
                speedup = speedups.get(variant) or measure_speedups([variant])[0]
                if speedup < best_speedup:
                    break
                if is_accurate(self.get_file(variant)):
                    best, best_speedup = variant, speedup
                    break
        return best

    def get_file(self, variant: QuantizationVariant) -> Path:
        """Return the file of `variant`, which is written on first use."""
        if variant not in self._paths:
            path = self.workspace / f"int8-{len(self._paths)}.onnx"
            quantize = self._quantize_static if variant.is_static else self._quantize_dynamic
            try:
                with _suppress_root_logging():
                    quantize(variant, path)
                Session(path, minimize_memory=True)(self.calibration_inputs[0])
            except OSError:
                raise
            except Exception as error:
                raise QuantizationError(summarize_error(error)) from error
            model = onnx_ir.load(path)
            quantize_embeddings(model)
            if variant.is_static:
                balance_rounding_errors(model, onnx_ir.load(self._get_source(variant)), MAX_CODE)
            model.metadata_props.clear()
            model.metadata_props.update(self.metadata)
            files.save_model(model, path)
            self._paths[variant] = path
        return self._paths[variant]

    def list_float_layers(self, variant: QuantizationVariant) -> list[str]:
        return [name for name in variant.float_nodes if self.operators[name] in LAYER_OPERATORS]

    @cached_property
    def _reference(self) -> Session:
        return Session(self.source)

    @cached_property
    def _has_attention(self) -> bool:
        return "Softmax" in list(self.operators.values())[:-1]

    def _list_full_variants(self) -> list[QuantizationVariant]:
        """Calibration is slow, and gains nothing over dynamic scales in a pure transformer."""
        convolution_count = list(self.operators.values()).count("Conv")
        variants = [QuantizationVariant(is_static=False)]
        if convolution_count > 1 or not self._has_attention:  # one may be a patch embedding
            variants += [QuantizationVariant(is_static=True, pads_channels=True)] * bool(
                self._padded_source
            )
            variants += [QuantizationVariant(is_static=True)]
        return variants

    def _get_source(self, variant: QuantizationVariant) -> Path:
        return (
            self._padded_source
            if variant.pads_channels and self._padded_source
            else self._unpadded_source
        )

    def _quantize_static(self, variant: QuantizationVariant, path: Path) -> None:
        """The padded graph is calibrated first: it has every tensor, so its ranges serve all."""
        quantization.quantize_static(
            self._get_source(variant),
            path,
            _CalibrationReader(map(self._reference.create_feed, self.calibration_inputs)),
            # All operators between convolutions can stay in integers. Attention masks cannot.
            op_types_to_quantize=list(LAYER_OPERATORS) if self._has_attention else None,
            activation_type=quantization.QuantType.QUInt8,
            nodes_to_exclude=list(variant.float_nodes),
            calibration_cache_path=self.workspace / "ranges.json",
            **WEIGHT_OPTIONS,
        )

    def _quantize_dynamic(self, variant: QuantizationVariant, path: Path) -> None:
        """The quantizer renames each Gemm to `<name>_MatMul`. Its convolutions are slow."""
        excluded = [name + suffix for name in variant.float_nodes for suffix in ("", "_MatMul")]
        model = onnx.load(self._get_source(variant))
        del model.graph.value_info[:]  # the quantizer transposes Gemm weights, but not their shapes
        quantization.quantize_dynamic(
            model, path, ["MatMul"], nodes_to_exclude=excluded, **WEIGHT_OPTIONS
        )

    def _list_partial_variants(
        self, full: QuantizationVariant, is_accurate: Callable[[Path], bool]
    ) -> Iterator[QuantizationVariant]:
        """Yield variants with more and more groups in float32, the most sensitive ones first."""
        if not is_accurate(self.source):
            return
        names = list(self.operators)
        layers = [i for i, name in enumerate(names) if self.operators[name] in LAYER_OPERATORS]
        starts = [part[0] for part in np.array_split(layers, GROUP_COUNT)[1:] if len(part)]
        groups = [tuple(names[i:j]) for i, j in itertools.pairwise([0, *starts, len(names)])]
        batches = self.calibration_inputs[:SENSITIVITY_BATCH_COUNT]
        expected = [y for inputs in batches for y in self._reference(inputs).values()]

        def measure_error(group: tuple[str, ...]) -> float:
            session = Session(self.get_file(replace(full, float_nodes=group)))
            actual = [y for inputs in batches for y in session(inputs).values()]
            return sum(
                float((a.float() - b.float()).square().sum() / (a.square().sum() + 1e-20))
                for a, b in zip(expected, actual, strict=True)
                if a.shape == b.shape
            )

        groups.sort(key=measure_error)
        for count in FLOAT_GROUP_COUNTS:
            if count < len(groups):
                yield replace(full, float_nodes=sum(groups[:count], ()))


@contextmanager
def _suppress_root_logging() -> Iterator[None]:
    """The quantizer logs advice to the root logger, which would also install a handler there."""
    root = logging.getLogger()
    handlers, root.handlers = root.handlers, [logging.NullHandler()]
    try:
        yield
    finally:
        root.handlers = handlers


class _CalibrationReader(quantization.CalibrationDataReader):
    def __init__(self, feeds: Iterator[dict[str, np.ndarray]]) -> None:
        self.feeds = feeds

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self.feeds, None)

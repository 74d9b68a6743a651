"""INT8 quantization of the exported file."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from compressor.core.settings import Settings
from compressor.transforms.base import FileContext, OptionalTransform
from exporters.errors import CheckFailed
from exporters.files import get_external_data_path
from exporters.int8 import QuantizationError, QuantizationVariant, Quantizer
from exporters.runtime import Session
from exporters.signature import Inputs


@dataclass(frozen=True)
class QuantizationChoice:
    quantizer: Quantizer
    variant: QuantizationVariant


class Quantization(OptionalTransform[Path, QuantizationChoice, FileContext]):
    name = "int8"

    def is_enabled(self, settings: Settings) -> bool:
        return bool(settings.deployment.int8)

    def choose(self, model: Path, context: FileContext) -> QuantizationChoice | None:
        if get_external_data_path(model).exists():  # the quantizer cannot write 2 GB
            return None
        quantizer = Quantizer(model, context.calibration_inputs, context.workspace)
        try:
            variant = quantizer.find_best_variant(
                context.timing_inputs, context.target, context.is_accurate
            )
        except QuantizationError:
            return None
        return QuantizationChoice(quantizer, variant) if variant else None

    def apply(self, model: Path, choice: QuantizationChoice) -> Path:
        return choice.quantizer.get_file(choice.variant)

    def verify(
        self, model: Path, choice: QuantizationChoice, result: Path, inputs: Inputs
    ) -> float:
        """Require the same output names and finite values. The metric evaluates their accuracy."""
        expected, actual = Session(model)(inputs), Session(result)(inputs)
        if list(expected) != list(actual):
            raise CheckFailed(f"the INT8 file has outputs {list(actual)}, not {list(expected)}")
        errors = [0.0]
        for name, y in expected.items():
            if y.isfinite().all() and not actual[name].isfinite().all():
                raise CheckFailed(f"the INT8 file's output {name} is not finite")
            if y.is_floating_point() and y.any() and y.shape == actual[name].shape:
                errors.append(float((y - actual[name]).abs().max() / y.abs().max()))
        return max(errors)

    def describe(self, choice: QuantizationChoice, error: float) -> dict[str, Any]:
        return {
            "kind": "static" if choice.variant.is_static else "dynamic",
            "layers_in_float32": choice.quantizer.list_float_layers(choice.variant),
            "relative_error": error,
        }

"""The commands that take a MODEL without a run: `inspect`, `export MODEL` and `latency`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from torch import nn

import exporters
from compressor.analysis.units import Analysis
from compressor.core.metadata import ModelMetadata
from compressor.core.progress import NoticeCallback, ProgressCallback
from compressor.core.settings import Settings
from compressor.frontends.loader import load_model_with_example
from compressor.pipeline import option_checks
from compressor.pipeline.capture import analyze_model
from compressor.pipeline.latency_table import record_latency_table
from compressor.reporting.statistics import summarize_prunable_units
from compressor.storage import output_plans, run_directory
from compressor.storage.output_directory import OutputDirectory, stage_single_file
from exporters.program import Program
from exporters.signature import Inputs

IMAGE_OPTIONS = ("image_size", "mean", "std")
"""Without `--data`, these apply to the example that is derived from the model."""


@dataclass(frozen=True)
class ModelWithExample:
    model: nn.Module
    metadata: ModelMetadata
    example: Inputs
    settings: Settings

    @classmethod
    def load(
        cls,
        model: str,
        weights: str | None = None,
        data: str | None = None,
        input_shape: str | None = None,
        **options: Any,
    ) -> Self:
        """Load `model`, with an example from `data`, from `input_shape` or from its metadata."""
        settings = Settings.from_options(options)
        unused = option_checks.find_unused_data_options([data])
        if data is None:
            unused = {name: reason for name, reason in unused.items() if name not in IMAGE_OPTIONS}
        option_checks.refuse_unused_options(unused, settings)
        return cls(*load_model_with_example(model, weights, data, input_shape, settings), settings)

    def analyze(self) -> tuple[Program, Analysis]:
        program, analysis = analyze_model(self.model, self.example, self.settings)
        self.check_shape_options(program.example)
        return program, analysis

    def check_shape_options(self, example: Inputs) -> None:
        unused = option_checks.find_unused_shape_options(example, self.settings)
        option_checks.refuse_unused_options(unused, self.settings)


def inspect_model(options: dict[str, Any], progress: ProgressCallback) -> dict[str, Any]:
    """Summarize the units that can be cut and the layers that are frozen."""
    progress("Capturing the model", 0)
    _, analysis = ModelWithExample.load(**options).analyze()
    return summarize_prunable_units(analysis)


def export_model(
    options: dict[str, Any], destination: Path, progress: ProgressCallback, notify: NoticeCallback
) -> float:
    """Write the uncut model to `destination`/model.onnx, and return its relative error."""
    with OutputDirectory.open(destination, notify) as directory:
        if not options.get("overwrite"):
            directory.require_no_conflicts(output_plans.MODEL_EXPORT)
        loaded = ModelWithExample.load(**options)
        loaded.check_shape_options(loaded.example)
        progress("Exporting and verifying", 0)
        with directory.stage_files(output_plans.MODEL_EXPORT) as staging:
            return exporters.export(
                loaded.model,
                loaded.example,
                staging / run_directory.MODEL_FILENAME,
                opset=loaded.settings.deployment.opset,
                dynamic_size=loaded.settings.deployment.dynamic_size,
                metadata=loaded.metadata.to_onnx_metadata(),
            )


def write_latency_table(
    options: dict[str, Any], path: Path, progress: ProgressCallback
) -> dict[str, Any]:
    """Measure the model's latency table, write it to `path`, and return it."""
    with stage_single_file(path, options.get("overwrite", False)) as staged:
        progress("Measuring", 0)
        loaded = ModelWithExample.load(**options)
        table = record_latency_table(*loaded.analyze(), loaded.settings)
        run_directory.write_json(staged, table)
    return table

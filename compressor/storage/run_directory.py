"""The names of the files in a run directory, and access to the small ones."""

import json
import math
from pathlib import Path
from typing import Any

from compressor.core.settings import Settings
from compressor.core.strict_json import format_strict_json
from compressor.storage.legacy_manifest import infer_manifest
from compressor.storage.manifest import MANIFEST_FILENAME, Manifest
from exporters.errors import InputError

MODEL_FILENAME, DENSE_FILENAME, PROGRAM_FILENAME = "model.onnx", "dense.onnx", "model.pt2"
JSON_REPORT_FILENAME, HTML_REPORT_FILENAME = "report.json", "report.html"
STATE_FILENAME, CONFIG_FILENAME, DECISIONS_FILENAME = (
    "state.safetensors",
    "config.toml",
    "decisions.json",
)
CHECKPOINT_DIRECTORY_NAME = "gatecut-checkpoints"

MODEL_FILENAMES = (MODEL_FILENAME, f"{MODEL_FILENAME}.data")
DENSE_FILENAMES = (DENSE_FILENAME, f"{DENSE_FILENAME}.data")
STATE_FILENAMES = (STATE_FILENAME, *DENSE_FILENAMES, CONFIG_FILENAME, DECISIONS_FILENAME)
"""The files that `train` writes."""


def get_size_filename(speedup: float) -> str:
    return f"model-{speedup:g}x.onnx"


def get_float32_path(path: Path) -> Path:
    return path.with_stem(f"{path.stem}-float32")


def list_result_filenames(settings: Settings) -> tuple[str, ...]:
    """List the files that the export stage can write with `settings`."""
    names = []
    for name in (MODEL_FILENAME, *map(get_size_filename, settings.goal.speedups[:-1])):
        names += [name, f"{name}.data", Path(name).with_suffix(".pt2").name]
        if settings.deployment.int8:
            names.append(get_float32_path(Path(name)).name)
    return (*names, JSON_REPORT_FILENAME, HTML_REPORT_FILENAME)


def require_state_file(directory: Path) -> Path:
    """Return the path of the state file, or raise `InputError` if `directory` has none."""
    if not (directory / STATE_FILENAME).is_file():
        raise InputError(f"{directory} is not a run directory: it has no {STATE_FILENAME}")
    return directory / STATE_FILENAME


def find_saved_config(directory: Path) -> Path | None:
    """Find the configuration of the interrupted run, or else of the finished one."""
    return next(
        filter(
            Path.exists,
            (directory / CHECKPOINT_DIRECTORY_NAME / CONFIG_FILENAME, directory / CONFIG_FILENAME),
        ),
        None,
    )


def read_manifest(directory: Path) -> Manifest:
    has_manifest = (directory / MANIFEST_FILENAME).exists()
    return Manifest.read(directory) if has_manifest else infer_manifest(directory)


def read_decisions(directory: Path) -> dict[str, Any] | None:
    """Read the measurements of the previous run, unless the file is absent or has changed."""
    if not read_manifest(directory).is_unchanged(DECISIONS_FILENAME):
        return None
    return json.loads((directory / DECISIONS_FILENAME).read_bytes())


def write_decisions(directory: Path, measurements: dict[str, Any]) -> None:
    """Write `measurements` so that `read_decisions` restores them, non-finite values included."""
    (directory / DECISIONS_FILENAME).write_text(json.dumps(measurements, indent=2) + "\n")


def read_report(directory: Path) -> dict[str, Any]:
    """Read report.json. A score that was written as null becomes NaN."""
    report = json.loads((directory / JSON_REPORT_FILENAME).read_bytes())
    for entry in (report, *report.get("sizes", [])):
        entry["scores"] = _replace_nulls(entry["scores"])
    report["goal"]["reached"] = _replace_nulls(report["goal"]["reached"])
    return report


def write_json(path: Path, value: Any) -> None:
    path.write_text(format_strict_json(value) + "\n")


def _replace_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _replace_nulls(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_replace_nulls, value))
    return math.nan if value is None else value

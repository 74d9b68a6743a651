"""Infer the manifest of a run directory of format 1 or 2, which has none.

The report names the model files and their sizes. The other files are recognized by a marker in
their contents, so that a user's file of the same name is not attributed to the run.
"""

import json
import mmap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from compressor.storage.manifest import FileRole, Manifest, ManifestEntry
from exporters.files import get_external_data_path

MARKERS = {
    ".safetensors": b'"gatecut"',
    ".toml": b"\nopset = ",
    ".json": b'"machine": ',
    ".html": b"gatecut",
    ".pt2": b"gatecut.json",
}
REPORT_KEYS = {"format", "goal", "dense", "model", "settings"}


def infer_manifest(directory: Path) -> Manifest:
    report = _read_report(directory / "report.json")
    if report is None and not _has_marker(directory / "state.safetensors"):
        return Manifest(directory)
    entries = _list_marked_entries(
        directory, FileRole.STATE, "state.safetensors", "config.toml", "decisions.json"
    )
    if report is None:
        entries += _list_onnx_entries(directory / "dense.onnx", FileRole.STATE)
        entries += _list_marked_entries(directory, FileRole.STATE, "model.pt2")
    else:
        entries += _list_report_entries(directory, report)
    return Manifest(directory, tuple(entries))


def _list_report_entries(directory: Path, report: dict[str, Any]) -> Iterator[ManifestEntry]:
    role = FileRole.RESULT
    yield ManifestEntry.from_file(directory / "report.json", role)
    yield from _list_marked_entries(directory, role, "report.html")
    yield from _list_onnx_entries(
        directory / "dense.onnx", FileRole.STATE, report["dense"]["bytes"]
    )
    for model in (report["model"], *report.get("sizes", [])):
        stem = Path(model["file"]).stem
        if not (directory / f"{stem}.onnx").is_file():  # recorded, so that `--resume` reports it
            yield ManifestEntry(f"{stem}.onnx", role, sha256="")
        yield from _list_onnx_entries(directory / f"{stem}.onnx", role, model["bytes"])
        yield from _list_marked_entries(directory, role, f"{stem}.pt2")
        if report.get("int8"):
            yield from _list_onnx_entries(directory / f"{stem}-float32.onnx", role)


def _list_onnx_entries(
    path: Path, role: FileRole, expected_size: int | None = None
) -> list[ManifestEntry]:
    """List an ONNX file and its external data; as changed, if their total size is unexpected."""
    parts = [part for part in (path, get_external_data_path(path)) if part.is_file()]
    if expected_size in (None, sum(part.stat().st_size for part in parts)):
        return [ManifestEntry.from_file(part, role) for part in parts]
    return [ManifestEntry(part.name, role, sha256="") for part in parts]


def _list_marked_entries(directory: Path, role: FileRole, *names: str) -> list[ManifestEntry]:
    paths = (directory / name for name in names)
    return [ManifestEntry.from_file(path, role) for path in paths if _has_marker(path)]


def _has_marker(path: Path) -> bool:
    if not path.is_file() or not path.stat().st_size:
        return False
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as contents:
        return contents.find(MARKERS[path.suffix]) >= 0


def _read_report(path: Path) -> dict[str, Any] | None:
    try:
        report = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return None
    match report:
        case {"dense": {"bytes": int()}, "model": {"bytes": int(), "file": str()}}:
            return report if report.keys() >= REPORT_KEYS else None
    return None

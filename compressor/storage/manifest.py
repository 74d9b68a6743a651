"""The manifest: which files of a directory gatecut wrote, and their checksums."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Self

from compressor.storage.checksums import compute_file_checksum
from exporters.errors import InputError, wrap_input_errors

MANIFEST_FILENAME = "gatecut-manifest.json"
MANIFEST_FORMAT = 1


class FileRole(StrEnum):
    """The values are part of the manifest format."""

    STATE = "state"
    """An input of a later stage of the directory's run."""
    RESULT = "result"
    """A model or report of the directory's run."""
    EXPORT = "export"
    """A file exported from a MODEL, or from the run of another directory."""


@dataclass(frozen=True)
class ManifestEntry:
    name: str
    role: FileRole
    sha256: str

    @classmethod
    def from_file(cls, path: Path, role: FileRole) -> Self:
        return cls(path.name, role, compute_file_checksum(path))


@dataclass(frozen=True)
class Manifest:
    """While files are being replaced, a name has two entries: the old and the new contents."""

    directory: Path
    entries: tuple[ManifestEntry, ...] = ()

    @classmethod
    def read(cls, directory: Path) -> Self:
        path = directory / MANIFEST_FILENAME
        with wrap_input_errors(f"{path} is damaged; delete it to continue without checksums"):
            stored = json.loads(path.read_bytes())
            if stored["format"] > MANIFEST_FORMAT:
                raise InputError(f"{path} has format {stored['format']}: upgrade gatecut")
            entries = tuple(
                ManifestEntry(entry["name"], FileRole(entry["role"]), entry["sha256"])
                for entry in stored["files"]
            )
            if any(Path(entry.name).name != entry.name for entry in entries):
                raise ValueError("an entry names a file in another directory")
        return cls(directory, entries)

    def to_json(self) -> str:
        files = [
            {"name": entry.name, "role": entry.role.value, "sha256": entry.sha256}
            for entry in self.entries
        ]
        return json.dumps({"format": MANIFEST_FORMAT, "files": files}, indent=2) + "\n"

    def list_names(self, *roles: FileRole) -> set[str]:
        return {entry.name for entry in self.entries if entry.role in roles}

    def is_unchanged(self, name: str) -> bool:
        """Whether the file `name` exists with the contents that gatecut wrote."""
        path = self.directory / name
        checksums = {entry.sha256 for entry in self.entries if entry.name == name}
        return bool(checksums) and path.is_file() and compute_file_checksum(path) in checksums

    def require_unchanged(self, names: Iterable[str], hint: str) -> None:
        """Raise `InputError`, ending in `hint`, unless the directory's run wrote each file."""
        run_names = self.list_names(FileRole.STATE, FileRole.RESULT)
        for name in sorted(names):
            path = self.directory / name
            if not path.exists():
                raise InputError(f"{path} is missing; {hint}")
            if name not in run_names or not self.is_unchanged(name):
                raise InputError(
                    f"{path} has changed since the run wrote it (replaced or damaged); {hint}"
                )

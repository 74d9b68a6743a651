"""Write a command's files into a locked directory without losing any other file.

A command writes to a staging directory. When it has succeeded, its files move into the output
directory and the manifest records them. Only a file whose checksum is in the manifest is ever
deleted or replaced; any other file that has the name of a new one is renamed to a backup.
"""

import itertools
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from compressor.core.progress import NoticeCallback, ignore_progress
from compressor.storage import run_directory
from compressor.storage.locking import lock_directory
from compressor.storage.manifest import MANIFEST_FILENAME, FileRole, Manifest, ManifestEntry
from exporters.errors import InputError

STAGING_DIRECTORY_NAME = ".gatecut-staging"


@dataclass(frozen=True, kw_only=True)
class OutputPlan:
    filenames: tuple[str, ...]
    """The files that the command can write."""
    role: FileRole
    """The role of those that are not in `run_directory.STATE_FILENAMES`."""
    superseded_roles: tuple[FileRole, ...] = ()
    """Earlier files with these roles are obsolete once the command has succeeded."""
    continues_run: bool = False
    """Whether this is a later stage, which updates the run's state without `--overwrite`."""

    def get_role(self, filename: str) -> FileRole:
        return FileRole.STATE if filename in run_directory.STATE_FILENAMES else self.role


@dataclass(frozen=True)
class OutputDirectory:
    path: Path
    manifest: Manifest
    """As read when the lock was acquired."""
    notify: NoticeCallback

    @classmethod
    @contextmanager
    def open(cls, path: Path, notify: NoticeCallback = ignore_progress) -> Iterator[Self]:
        """Hold the lock of `path`. `notify` is called for each backup."""
        try:
            os.fspath(path).encode()
        except UnicodeEncodeError:
            raise InputError(f"onnxruntime cannot open files in {path}: it is not UTF-8") from None
        with lock_directory(path):
            yield cls(path, run_directory.read_manifest(path), notify)

    def require_no_conflicts(self, plan: OutputPlan) -> None:
        """Raise `InputError` if `plan` would replace or delete a file."""
        updatable = self.manifest.list_names(FileRole.STATE) if plan.continues_run else set()
        for name in (*plan.filenames, *sorted(self.manifest.list_names(*plan.superseded_roles))):
            is_update = name in updatable and self.manifest.is_unchanged(name)
            if os.path.lexists(self.path / name) and not is_update:
                raise InputError(
                    f"{self.path / name} exists; choose another directory, or add --overwrite"
                )

    def require_sources_kept(self, plan: OutputPlan, sources: Iterable[Path]) -> None:
        """Raise `InputError` if `plan` would replace or delete a file that the command reads."""
        names = self.manifest.list_names(*plan.superseded_roles) | {*plan.filenames}
        for source in filter(os.path.isfile, sources):
            if (path := source.resolve()).parent == self.path.resolve() and path.name in names:
                raise InputError(
                    f"{source} is an input of this run, which would replace or delete it; "
                    "choose another directory"
                )

    @contextmanager
    def stage_files(self, plan: OutputPlan) -> Iterator[Path]:
        """Yield the staging directory, and publish its files if the block succeeds."""
        with create_staging_directory(self.path) as staging:
            yield staging
            self._publish_files(staging, plan)

    def _publish_files(self, staging: Path, plan: OutputPlan) -> None:
        new_entries = tuple(
            ManifestEntry.from_file(path, plan.get_role(path.name))
            for path in sorted(staging.iterdir())
        )
        new_names = {entry.name for entry in new_entries}
        obsolete = self.manifest.list_names(*plan.superseded_roles) | {*plan.filenames, *new_names}
        # Both generations are recorded first, so that a kill leaves every file accounted for.
        self._write_manifest(staging, self.manifest.entries + new_entries)
        for name in sorted(obsolete):
            is_disposable = self.manifest.is_unchanged(name)
            if name in new_names:
                if not is_disposable and os.path.lexists(self.path / name):
                    self._back_up_file(name)
                (staging / name).replace(self.path / name)
            elif is_disposable:
                (self.path / name).unlink()
        retained = tuple(entry for entry in self.manifest.entries if entry.name not in obsolete)
        self._write_manifest(staging, retained + new_entries)

    def _write_manifest(self, staging: Path, entries: tuple[ManifestEntry, ...]) -> None:
        (staging / MANIFEST_FILENAME).write_text(Manifest(self.path, entries).to_json())
        (staging / MANIFEST_FILENAME).replace(self.path / MANIFEST_FILENAME)

    def _back_up_file(self, name: str) -> None:
        candidates = (self.path / f"{name}.backup-{number}" for number in itertools.count(1))
        backup = next(itertools.filterfalse(os.path.lexists, candidates))
        (self.path / name).rename(backup)
        self.notify(f"Kept {self.path / name} as {backup.name}: it is not a file of gatecut's.")


@contextmanager
def create_staging_directory(locked_directory: Path) -> Iterator[Path]:
    staging = locked_directory / STAGING_DIRECTORY_NAME
    with suppress(FileNotFoundError):
        shutil.rmtree(staging)  # left by a process that was killed
    staging.mkdir()
    try:
        yield staging
    finally:
        shutil.rmtree(staging, ignore_errors=True)


@contextmanager
def stage_single_file(path: Path, overwrite: bool) -> Iterator[Path]:
    """Yield a temporary path that becomes `path`, a file that the user named, on success."""
    with lock_directory(path.parent), create_staging_directory(path.parent) as staging:
        if os.path.lexists(path) and not overwrite:
            raise InputError(f"{path} exists; choose another name, or add --overwrite")
        yield staging / path.name
        (staging / path.name).replace(path)

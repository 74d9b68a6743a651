"""Checkpoints: written atomically, kept for two generations, and read without unpickling code."""

import math
import os
import time
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from compressor.core.progress import NoticeCallback
from compressor.storage.codec import FORMAT_VERSION, encode
from compressor.storage.migrations import decode_checkpoint
from compressor.storage.run_directory import CONFIG_FILENAME
from exporters.errors import InputError

GENERATION_FILENAMES = ("latest.pt", "previous.pt")
PARTIAL_FILENAME, DAMAGED_FILENAME = "partial.pt", "damaged.pt"
DEFAULT_INTERVAL_SECONDS = 30
MAX_TIME_FRACTION = 0.02
"""The default interval grows until saving takes at most this fraction of the time."""


class CheckpointStore:
    def __init__(self, directory: Path, interval_seconds: float | None = None) -> None:
        self.directory, self.interval_seconds = directory, interval_seconds
        self._due_time = time.monotonic() + (interval_seconds or DEFAULT_INTERVAL_SECONDS)
        self._paths = [directory / name for name in GENERATION_FILENAMES]

    @property
    def has_checkpoint(self) -> bool:
        return any(path.exists() for path in self._paths)

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._due_time

    def save(self, contents: dict[str, Any]) -> None:
        start_time, (latest, previous) = time.monotonic(), self._paths
        partial = self.directory / PARTIAL_FILENAME
        self._due_time = math.inf  # if encoding fails, do not retry at every step
        stored = {"format": FORMAT_VERSION, "contents": encode(contents)}
        try:
            self.directory.mkdir(exist_ok=True)
            with partial.open("wb") as file:
                torch.save(stored, file)
                file.flush()
                os.fsync(file.fileno())
        except (OSError, RuntimeError) as error:  # torch wraps the OSError in a RuntimeError
            partial.unlink(missing_ok=True)
            cause = error if isinstance(error, OSError) else error.__context__ or error
            raise OSError(
                f"cannot write a checkpoint to {self.directory}: {cause}. "
                "Earlier checkpoints are intact: fix the error and rerun with --resume"
            ) from error
        with suppress(FileNotFoundError):
            latest.replace(previous)
        partial.replace(latest)
        duration = time.monotonic() - start_time
        default_interval = max(DEFAULT_INTERVAL_SECONDS, duration / MAX_TIME_FRACTION)
        self._due_time = time.monotonic() + (self.interval_seconds or default_interval)

    def load(self, notify: NoticeCallback) -> dict[str, Any]:
        """Load the newest checkpoint whose checksums are valid."""
        path, latest = self._find_valid_path(), self._paths[0]
        if path != latest and latest.exists():
            notify(f"{latest} is damaged, so the run resumed from {path.name}.")
            # Otherwise the next save would rotate the damaged file over the valid one.
            latest.replace(self.directory / DAMAGED_FILENAME)
        return _read_checkpoint(path)

    def load_read_only(self) -> dict[str, Any]:
        """As `load`, without changing any file."""
        return _read_checkpoint(self._find_valid_path())

    def delete(self) -> None:
        """Delete the files that checkpointing writes, and the directory if it is then empty."""
        with suppress(OSError):
            for name in (
                *reversed(GENERATION_FILENAMES),
                PARTIAL_FILENAME,
                DAMAGED_FILENAME,
                CONFIG_FILENAME,
            ):
                (self.directory / name).unlink(missing_ok=True)
            self.directory.rmdir()

    def _find_valid_path(self) -> Path:
        paths = [path for path in self._paths if path.exists()]
        if path := next(filter(_has_valid_checksums, paths), None):
            return path
        raise InputError(f"{paths[0]} is damaged, with none before it; --overwrite restarts")


def _read_checkpoint(path: Path) -> dict[str, Any]:
    return decode_checkpoint(torch.load(path, "cpu", weights_only=True), path)


def _has_valid_checksums(path: Path) -> bool:
    """torch.load does not verify the CRCs that torch.save writes."""
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.testzip() is None
    except (zipfile.BadZipFile, EOFError, NotImplementedError, ValueError):
        return False

"""The lock that gives one command at a time access to a directory."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from exporters.errors import InputError, wrap_input_errors

LOCK_FILENAME = ".gatecut-lock"


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Create and lock `directory`, or raise `InputError` if another command holds its lock.

    The operating system releases the lock of a process that dies. A directory that was created
    here is removed again if it stays empty.
    """
    with wrap_input_errors(f"cannot write to {directory}"):
        lock, is_new = FileLock(directory / LOCK_FILENAME, blocking=False), not directory.exists()
        directory.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire()
        except Timeout:
            raise InputError(f"another run is using {directory}") from None
    try:
        yield
    finally:
        with suppress(OSError):
            (directory / LOCK_FILENAME).unlink()
            if is_new:
                directory.rmdir()
        lock.release()


@contextmanager
def lock_for_reading(directory: Path) -> Iterator[None]:
    """Lock `directory`, unless it is read-only and therefore cannot hold a lock file."""
    with lock_directory(directory) if os.access(directory, os.W_OK) else nullcontext():
        yield

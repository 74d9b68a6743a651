"""A training stage in progress: its staged files, checkpoints and signal handling."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from compressor.core.interrupts import InterruptHandler
from compressor.core.progress import NoticeCallback
from compressor.core.settings.process import ProcessSettings
from compressor.storage import run_directory
from compressor.storage.checkpoints import CheckpointStore
from compressor.storage.identity import Identity, require_same_identity
from compressor.storage.output_directory import OutputDirectory, OutputPlan
from exporters.errors import InputError


@dataclass
class ActiveRun:
    output_directory: Path
    staging_directory: Path
    """Its files move into `output_directory` when the stage has succeeded."""
    checkpoints: CheckpointStore
    interrupts: InterruptHandler = field(default_factory=InterruptHandler)
    identity: Identity = field(default_factory=dict)
    config: str = ""
    """Saved with the first checkpoint, so that `--resume` needs no other option."""

    @classmethod
    @contextmanager
    def open(
        cls, directory: OutputDirectory, plan: OutputPlan, process: ProcessSettings
    ) -> Iterator[Self]:
        """Start or resume a stage. On success, publish its files and delete its checkpoints."""
        path = directory.path
        checkpoints = CheckpointStore(
            path / run_directory.CHECKPOINT_DIRECTORY_NAME, process.checkpoint_every
        )
        if not (process.overwrite or (process.resume and checkpoints.has_checkpoint)):
            if checkpoints.has_checkpoint:
                raise InputError(f"{path} holds an interrupted run: add --resume or --overwrite")
            directory.require_no_conflicts(plan)
        with directory.stage_files(plan) as staging:
            run = cls(path, staging, checkpoints)
            with run.interrupts.install_handlers():
                yield run
        checkpoints.delete()

    def restore(
        self, identity: Identity, resume: bool, notify: NoticeCallback
    ) -> dict[str, Any] | None:
        """Load the checkpoint if `resume` is set and there is one. It must match `identity`."""
        self.identity = identity
        if not (resume and self.checkpoints.has_checkpoint):
            return None
        contents = self.checkpoints.load(notify)
        require_same_identity(contents["identity"], identity, self.output_directory)
        return contents

    def save_checkpoint_if_due(self, create_snapshot: Callable[[], dict[str, Any]]) -> None:
        """Save if the interval has elapsed or a signal is pending, and then raise that signal."""
        if self.checkpoints.is_due or self.interrupts.pending_signal:
            self.save(create_snapshot())
            self.interrupts.raise_if_pending()

    def save(self, snapshot: dict[str, Any]) -> None:
        try:
            self.checkpoints.save({"identity": self.identity} | snapshot)
        except InputError:  # a graph that cannot be serialized can still be compressed
            return
        if self.config:
            staged = self.staging_directory / f"{run_directory.CONFIG_FILENAME}.partial"
            staged.write_text(self.config, "utf-8")
            staged.replace(self.checkpoints.directory / run_directory.CONFIG_FILENAME)
            self.config = ""

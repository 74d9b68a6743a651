"""Reopen a run directory, after checking that its files and data are those of the run."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from compressor.core.job import Job
from compressor.core.progress import NoticeCallback, ignore_progress
from compressor.core.randomness import seed_generators
from compressor.data.reader import DataReader, is_factory_source
from compressor.data.splits import Splits
from compressor.frontends.loader import load_model
from compressor.frontends.python_models import FactoryFrontend
from compressor.frontends.registry import select_frontend
from compressor.pipeline.preparation import (
    prepare_run,
)
from compressor.storage import run_directory, state_file
from compressor.storage.checkpoints import CheckpointStore
from compressor.storage.identity import require_same_data, require_same_identity
from compressor.storage.manifest import FileRole, Manifest
from compressor.storage.run_record import RunRecord
from compressor.storage.state_file import RunState
from compressor.tasks.task import TaskSpec, create_task
from compressor.tasks.task_data import TaskData
from exporters.errors import InputError

RESTART_HINT = "restore the file, or start the run again with --overwrite"


def load_run_state(directory: Path, options: dict[str, Any]) -> RunState:
    """Load the state of the run in `directory`, with this command's `options` in its settings."""
    state = state_file.load_state(directory)
    state.settings = state.settings.replace(**{"overwrite": False, "resume": False} | options)
    return state


def load_verified_state(manifest: Manifest, options: dict[str, Any]) -> RunState:
    """As `load_run_state`, and verify the files that the later stages read."""
    state = load_run_state(manifest.directory, options)
    names = manifest.list_names(FileRole.STATE) & {*run_directory.DENSE_FILENAMES}
    names.add(run_directory.STATE_FILENAME)
    if state.learned_gates and (manifest.directory / run_directory.DECISIONS_FILENAME).exists():
        names.add(run_directory.DECISIONS_FILENAME)
    manifest.require_unchanged(names, RESTART_HINT)
    return state


def load_verified_data(state: RunState, directory: Path, notify: NoticeCallback) -> TaskData:
    """Read the run's data again, and verify that it has not changed."""
    task_data = reopen_task_data(state, directory)
    require_same_data(state.record.identity, task_data.splits, directory)
    for line in task_data.splits.describe():
        notify(line)
    return task_data


def find_resumed_record(job: Job) -> RunRecord | None:
    """Return the record in the checkpoint that `job` resumes, if there is one."""
    checkpoints = CheckpointStore(job.output_directory / run_directory.CHECKPOINT_DIRECTORY_NAME)
    if job.settings.process.resume and checkpoints.has_checkpoint:
        return checkpoints.load_read_only()["record"]
    return None


def find_completed_state(job: Job, manifest: Manifest, last_filename: str) -> RunState | None:
    """Return the verified state if `job` resumes a run that has written `last_filename`."""
    directory = manifest.directory
    is_complete = (
        last_filename in manifest.list_names(FileRole.STATE, FileRole.RESULT)
        and not CheckpointStore(directory / run_directory.CHECKPOINT_DIRECTORY_NAME).has_checkpoint
    )
    if not (job.settings.process.resume and is_complete):
        return None
    state = load_verified_state(manifest, {})
    current = prepare_run(job, None, ignore_progress, resumed=state.record).state
    require_same_identity(state.record.identity, current.record.identity, directory)
    return state


def load_verified_report(manifest: Manifest) -> dict[str, Any]:
    """Load the report of a completed run, and verify the model files that it describes."""
    names = manifest.list_names(FileRole.RESULT, FileRole.EXPORT) - {
        run_directory.HTML_REPORT_FILENAME
    }
    manifest.require_unchanged(
        names, f"`gatecut export {manifest.directory} --overwrite` writes it again"
    )
    return run_directory.read_report(manifest.directory)


def reopen_task_data(state: RunState, directory: Path) -> TaskData:
    """Restore the task of the run stored in `directory`, and read its data again."""
    record = state.record
    if "train" not in record.data_sources:
        raise InputError(
            "this run received its data or loss through Python, so it cannot continue here"
        )
    _restore_generators(state, directory)
    reader = DataReader(
        record.signature, replace(record.metadata), state.settings, version=record.data_version
    )
    splits = Splits.open(record.data_sources, reader)
    task = create_task(TaskSpec.from_record(record.task))
    return TaskData.bind(splits, task, state.network, record.metadata.class_indices)


def _restore_generators(state: RunState, directory: Path) -> None:
    """Set the global generators to their state before the run first read its data.

    A data factory may draw from them, as `random_split` does. The run seeded them and then loaded
    the model, which also draws, so the load is repeated. The stored state covers only torch's
    generator, and runs of formats 1 and 2 have none.
    """
    record = state.record
    seed_generators(state.settings.training.seed)
    if any(map(is_factory_source, record.data_sources.values())):
        # The model's source may be gone. `require_same_data` reports it if the rows then differ.
        with suppress(InputError):
            job = Job.from_config(directory / run_directory.CONFIG_FILENAME, {})
            is_user_code = isinstance(select_frontend(job.model), FactoryFrontend)
            if is_user_code or not record.data_generator_state:
                load_model(job.model, job.weights)
    if record.data_generator_state:
        state_bytes = bytearray.fromhex(record.data_generator_state)
        torch.set_rng_state(torch.frombuffer(state_bytes, dtype=torch.uint8))

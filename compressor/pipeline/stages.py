"""The pipeline: `compress` runs every stage, and `train`, `cut` and `export` run one part each.

1. Prepare: load the model and the data, capture the graph, find the units (channels, heads and
   branches) that can be removed, and write dense.onnx, the baseline of every measurement.
2. Train: put a gate on each unit, and learn which gates can close within the goal.
3. Cut: remove the closed units, check the result against the gated network, and recover accuracy
   by distillation from the dense model.
4. Export: write model.onnx, verify it in onnxruntime, and measure its latency and accuracy.

A `RunState` passes from stage to stage, between commands as state.safetensors. With several
processes, the leader runs the stages and the workers only contribute gradients.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from compressor.core.job import Job
from compressor.core.memory import retain_freed_memory
from compressor.core.progress import NoticeCallback, ProgressCallback, ignore_progress
from compressor.core.randomness import fork_random_state
from compressor.core.sources import resolve_existing_file
from compressor.frontends.exported_program import save_program
from compressor.graph.network import Network
from compressor.graph.serialization import serialize_network
from compressor.pipeline import resumption
from compressor.pipeline.export_stage import deliver_model
from compressor.pipeline.job_loading import load_job
from compressor.pipeline.option_checks import find_unused_model_options, refuse_unused_options
from compressor.pipeline.preparation import prepare_run
from compressor.pipeline.resumption import reopen_task_data
from compressor.pipeline.training_driver import TrainingDriver
from compressor.pipeline.worker_loop import broadcast_result, run_worker_loop
from compressor.storage import output_plans, run_directory
from compressor.storage.checkpoints import CheckpointStore
from compressor.storage.locking import lock_for_reading
from compressor.storage.output_directory import OutputDirectory, OutputPlan
from compressor.storage.run import ActiveRun
from compressor.storage.run_directory import (
    CONFIG_FILENAME,
    DENSE_FILENAME,
    JSON_REPORT_FILENAME,
    MODEL_FILENAME,
    PROGRAM_FILENAME,
    STATE_FILENAME,
)
from compressor.storage.state_file import save_state
from compressor.training.distributed import DistributedContext
from exporters.errors import InputError, wrap_library_errors


@dataclass(frozen=True)
class Result:
    model: Network
    """The compressed model, an `nn.Module`."""
    path: Path
    """Its ONNX file."""
    report: dict[str, Any]
    """The contents of report.json."""


@wrap_library_errors()
def compress(
    model: Any = None,
    train: Any = None,
    *,
    config: str | os.PathLike[str] | None = None,
    progress: ProgressCallback = ignore_progress,
    notify: NoticeCallback = ignore_progress,
    **options: Any,
) -> Result:
    """Compress `model`, and write the verified ONNX file and its report to the directory `out`.

    Args:
        model: An `nn.Module`, which is not modified, or a name as on the command line.
        train: A Dataset, a DataLoader, tensors, or a name as `--data` takes it.
        config: A TOML file of options.
        progress: Called with the current stage and the fraction of the budget that is spent.
        notify: Called with each line that the command line would print during the run.
        options: The options of `gatecut compress`, and the functions `loss` and `metric`.

    Raises:
        InputError: The model, data or options cannot be used.
        CheckFailed: A result failed verification, so no model was written.
    """
    if train is not None and "data" in options:
        raise InputError("give the training data as train or as data, not both")
    sources = {name: x for name, x in (("model", model), ("data", train)) if x is not None}
    job = load_job(config, sources | options, notify)
    with _join_processes(job.settings.process.device) as distributed:
        if distributed.is_leader:
            result = _run_all_stages(job, distributed, progress, notify)
            network, report = broadcast_result(distributed, result)
        else:
            network, report = _run_worker(job, distributed)
    return Result(network, job.output_directory / MODEL_FILENAME, report)


def _run_all_stages(
    job: Job, distributed: DistributedContext, progress: ProgressCallback, notify: NoticeCallback
) -> tuple[Network, dict[str, Any]]:
    with OutputDirectory.open(job.output_directory, notify) as directory:
        if state := resumption.find_completed_state(job, directory.manifest, JSON_REPORT_FILENAME):
            return state.network, resumption.load_verified_report(directory.manifest)

        plan = output_plans.plan_compress(job.settings)
        _require_sources_kept(job, directory, plan)
        with ActiveRun.open(directory, plan, job.settings.process) as run:
            driver = _prepare_training(job, run, distributed, progress, notify)
            state, task_data = driver.finish(), driver.task_data
            _save_settings_and_measurements(driver, job, run)
            with suppress(InputError):  # a graph that cannot be serialized can still be exported
                save_state(state, run.staging_directory)
            del driver  # frees the teacher before the export
            return state.network, deliver_model(
                state,
                task_data,
                run.staging_directory / DENSE_FILENAME,
                run.staging_directory,
                progress,
            )


def run_train_stage(job: Job, progress: ProgressCallback, notify: NoticeCallback) -> None:
    """Prepare the run, learn the gates, and store them for `run_cut_stage`."""
    if len(job.settings.goal.speedups) > 1:
        raise InputError("several speed-ups need `gatecut compress`: each is cut from the last")
    with _join_processes(job.settings.process.device) as distributed:
        if not distributed.is_leader:
            return _run_worker(job, distributed)
        with OutputDirectory.open(job.output_directory, notify) as directory:
            if not resumption.find_completed_state(job, directory.manifest, STATE_FILENAME):
                _require_sources_kept(job, directory, output_plans.TRAIN)
                with ActiveRun.open(directory, output_plans.TRAIN, job.settings.process) as run:
                    driver = _prepare_training(job, run, distributed, progress, notify)
                    serialize_network(driver.network)  # fail before training
                    save_state(driver.learn_final_gates(), run.staging_directory)
                    _save_settings_and_measurements(driver, job, run)
        return broadcast_result(distributed, None)


def run_cut_stage(
    path: Path, options: dict[str, Any], progress: ProgressCallback, notify: NoticeCallback
) -> None:
    """Remove the closed units of the run in `path`, and recover. `options` are process options."""
    run_directory.require_state_file(path)
    with _join_processes(options.get("device", "auto")) as distributed:
        if not distributed.is_leader:
            state = resumption.load_run_state(path, options)
            return run_worker_loop(distributed, state, reopen_task_data(state, path))
        with OutputDirectory.open(path, notify) as directory:
            state = resumption.load_verified_state(directory.manifest, options)
            if state.learned_gates:
                task_data = resumption.load_verified_data(state, path, notify)
                with ActiveRun.open(directory, output_plans.CUT, state.settings.process) as run:
                    state = TrainingDriver(state, task_data, run, distributed, progress).finish()
                    program = state.network.export_program()
                    save_program(
                        program, state.record.metadata, run.staging_directory / PROGRAM_FILENAME
                    )
                    save_state(state, run.staging_directory)
            elif not state.settings.process.resume:
                raise InputError(f"{path} is cut already; `gatecut export {path}` exports it")
        return broadcast_result(distributed, None)


def run_export_stage(
    source: Path,
    destination: Path,
    options: dict[str, Any],
    progress: ProgressCallback,
    notify: NoticeCallback,
) -> Result:
    """Export, verify and measure the cut run in `source`, with `options` changed."""
    run_directory.require_state_file(source)
    is_in_place = source.resolve() == destination.resolve()
    with (
        nullcontext() if is_in_place else lock_for_reading(source),
        OutputDirectory.open(destination, notify) as directory,
    ):
        state = resumption.load_verified_state(run_directory.read_manifest(source), options)
        if state.learned_gates:
            raise InputError(f"{source} is not cut yet; run `gatecut cut {source}` first")
        resolve_existing_file(source / DENSE_FILENAME)
        plan = output_plans.plan_run_export(state.settings, is_in_place)
        if not state.settings.process.overwrite:
            directory.require_no_conflicts(plan)
        task_data = resumption.load_verified_data(state, source, notify)
        with directory.stage_files(plan) as staging:
            report = deliver_model(state, task_data, source / DENSE_FILENAME, staging, progress)
    return Result(state.network, destination / MODEL_FILENAME, report)


def _require_sources_kept(job: Job, directory: OutputDirectory, plan: OutputPlan) -> None:
    """Exempt a resumed run: it may predate this check, and cannot change its directory."""
    checkpoints = CheckpointStore(directory.path / run_directory.CHECKPOINT_DIRECTORY_NAME)
    if not (job.settings.process.resume and checkpoints.has_checkpoint):
        directory.require_sources_kept(plan, job.list_source_paths())


def _prepare_training(
    job: Job,
    run: ActiveRun,
    distributed: DistributedContext,
    progress: ProgressCallback,
    notify: NoticeCallback,
) -> TrainingDriver:
    resumed = resumption.find_resumed_record(job)
    prepared = prepare_run(job, run.staging_directory / DENSE_FILENAME, progress, notify, resumed)
    unused = find_unused_model_options(prepared.original, job.settings)
    refuse_unused_options(unused, job.settings, job.recorded_options, notify)
    run.config = job.to_toml()
    return TrainingDriver(prepared.state, prepared.task_data, run, distributed, progress, prepared)


def _run_worker(job: Job, distributed: DistributedContext) -> Any:
    """Contribute gradients until the leader broadcasts its result."""
    prepared = prepare_run(job, None, ignore_progress, resumed=resumption.find_resumed_record(job))
    return run_worker_loop(distributed, prepared.state, prepared.task_data)


def _save_settings_and_measurements(driver: TrainingDriver, job: Job, run: ActiveRun) -> None:
    (run.staging_directory / CONFIG_FILENAME).write_text(job.to_toml(), "utf-8")
    run_directory.write_decisions(run.staging_directory, driver.measurements.entries)


@contextmanager
def _join_processes(device: str) -> Iterator[DistributedContext]:
    with fork_random_state(), retain_freed_memory(), DistributedContext.join(device) as distributed:
        yield distributed

"""The commands. They import torch only when they run, so that `--help` is instant."""

import io
import sys
from collections.abc import Collection
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import click

from compressor.cli.execution import CommandResult, handle_command, print_notice
from compressor.cli.options import (
    READER_OPTIONS,
    TIMING_OPTIONS,
    add_data_option,
    add_job_options,
    add_model_options,
    add_output_option,
    add_setting_options,
)
from compressor.core.job import DEFAULT_OUTPUT_DIRECTORY
from compressor.core.progress import ProgressCallback
from compressor.core.settings import PROCESS_OPTIONS, Settings
from compressor.core.settings.declaration import format_flag
from exporters.errors import InputError

RUN_EXPORT_OPTIONS = {"opset", "int8", "overwrite"}


@click.group()
@click.version_option(package_name="gatecut")
def main() -> None:
    """Turn a trained PyTorch model into a measurably faster, verified ONNX file.

    MODEL is timm:NAME, torchvision:NAME, hf:ID_OR_DIRECTORY, file.pt2 or file.py:factory.
    Set GATECUT_TRACEBACK=1 to see the traceback of an error.
    """
    if isinstance(sys.stdout, io.TextIOWrapper):  # its encoding may be a legacy code page
        sys.stdout.reconfigure(errors="backslashreplace")


@main.command("compress")
@add_job_options
@handle_command
def run_compress(progress: ProgressCallback, **options: Any) -> CommandResult:
    """Learn the gates, cut, recover, export and measure."""
    return _compress_model(progress, **options)


@main.command("demo")
@add_output_option
@add_setting_options("overwrite")
@handle_command
def run_demo(
    progress: ProgressCallback, out: Path = Path("gatecut-demo"), **options: Any
) -> CommandResult:
    """Compress a small Fashion-MNIST network, offline."""
    package = Path(__file__).parents[1]
    installed = package / "demo_files"
    directory = installed if installed.exists() else package.parent / "models" / "demo"
    return _compress_model(progress, config=directory / "demo.toml", out=out, **options)


@main.command("train")
@add_job_options
@handle_command
def run_train(
    progress: ProgressCallback, config: str | None = None, **options: Any
) -> CommandResult:
    """Learn the gates and stop."""
    from compressor.pipeline.job_loading import load_job
    from compressor.pipeline.stages import run_train_stage

    job = load_job(config, options, print_notice)
    run_train_stage(job, progress, print_notice)
    return CommandResult(
        value={"folder": str(job.output_directory)},
        message=f"The gates are learned. Next: gatecut cut {job.output_directory}",
    )


@main.command("cut")
@click.argument("directory", type=click.Path(path_type=Path))
@add_setting_options(*PROCESS_OPTIONS)
@handle_command
def run_cut(progress: ProgressCallback, directory: Path, **options: Any) -> CommandResult:
    """Cut what `train` learned, and recover."""
    from compressor.pipeline.stages import run_cut_stage

    run_cut_stage(directory, options, progress, print_notice)
    return CommandResult(
        value={"folder": str(directory)},
        message=f"The model is cut. Next: gatecut export {directory}",
    )


@main.command("export")
@add_model_options
@add_output_option
@add_setting_options(*RUN_EXPORT_OPTIONS, "dynamic_size", *READER_OPTIONS)
@handle_command
def run_export(
    progress: ProgressCallback, out: Path | None = None, **options: Any
) -> CommandResult:
    """Write a verified ONNX file, from a run directory or a MODEL.

    A run directory takes only --out, --opset, --int8 and --overwrite.
    """
    from compressor.pipeline.model_commands import export_model
    from compressor.pipeline.stages import run_export_stage
    from compressor.storage.run_directory import MODEL_FILENAME

    if (source := Path(options["model"])).is_dir():
        del options["model"]
        _refuse_options(
            options.keys() - RUN_EXPORT_OPTIONS,
            "on a run directory: the run's model, data and input sizes are fixed",
        )
        result = run_export_stage(source, out or source, options, progress, print_notice)
        return _present_report(result.report, result.path)

    _refuse_options(options.keys() & {"int8"}, "on a MODEL: give a run directory, or use compress")
    path = (out or DEFAULT_OUTPUT_DIRECTORY) / MODEL_FILENAME
    error = export_model(options, path.parent, progress, print_notice)
    return CommandResult(
        value={"file": str(path), "error": error},
        message=f"{path} equals the model within {error:.0e}",
    )


@main.command("bench")
@click.argument("files", nargs=-1, required=True)
@add_data_option
@add_setting_options(*TIMING_OPTIONS, *READER_OPTIONS)
@handle_command
def run_bench(
    progress: ProgressCallback, files: tuple[str, ...], data: str | None = None, **options: Any
) -> CommandResult:
    """Time ONNX files against the first; with data, score them."""
    from compressor.pipeline.bench import benchmark_files
    from compressor.pipeline.option_checks import find_unused_data_options, refuse_unused_options
    from compressor.reporting.terminal import show_bench
    from compressor.storage.locking import lock_for_reading
    from compressor.storage.manifest import MANIFEST_FILENAME

    settings = Settings.from_options(options)
    if data is None:
        _refuse_options(options.keys() & READER_OPTIONS, "without --data")
    refuse_unused_options(find_unused_data_options([data]), settings)
    progress("Measuring", 0)
    with ExitStack() as locks:
        for directory in {Path(file).resolve().parent for file in files}:
            if (directory / MANIFEST_FILENAME).exists():
                locks.enter_context(lock_for_reading(directory))
        return CommandResult(value=benchmark_files(list(files), data, settings), show=show_bench)


@main.command("inspect")
@add_model_options
@add_setting_options("keep", "length", "dynamic_size", *READER_OPTIONS)
@handle_command
def run_inspect(progress: ProgressCallback, **options: Any) -> CommandResult:
    """Show what can be cut, what is frozen, and why."""
    from compressor.pipeline.model_commands import inspect_model
    from compressor.reporting.terminal import show_prunable_units

    return CommandResult(value=inspect_model(options, progress), show=show_prunable_units)


@main.command("latency")
@add_model_options
@click.option("-o", "--out", type=click.Path(dir_okay=False, path_type=Path), help="[latency.json]")
@add_setting_options(*TIMING_OPTIONS, "keep", "dynamic_size", "overwrite", *READER_OPTIONS)
@handle_command
def run_latency(
    progress: ProgressCallback, out: Path = Path("latency.json"), **options: Any
) -> CommandResult:
    """Record this machine's timings, for --latency-table on another."""
    from compressor.pipeline.model_commands import write_latency_table

    return CommandResult(
        value=write_latency_table(options, out, progress),
        message=f"Recorded. Next, on the training machine: gatecut compress --latency-table {out}",
    )


def _compress_model(progress: ProgressCallback, **options: Any) -> CommandResult:
    from compressor.pipeline.stages import compress

    result = compress(progress=progress, notify=print_notice, **options)
    return _present_report(result.report, result.path)


def _present_report(report: dict[str, Any], model_path: Path) -> CommandResult:
    from compressor.reporting.descriptions import describe_goal
    from compressor.reporting.terminal import show_report
    from compressor.storage.run_directory import HTML_REPORT_FILENAME

    page_path = model_path.with_name(HTML_REPORT_FILENAME)
    return CommandResult(
        value=report,
        show=show_report,
        message=f"Verified and written: {model_path}, with {page_path}",
        missed_goal=None if report["goal"]["met"] else describe_goal(report["goal"]),
    )


def _refuse_options(names: Collection[str], reason: str) -> None:
    if names:
        flags = ", ".join(map(format_flag, sorted(names)))
        raise InputError(f"{flags} cannot be used {reason}")

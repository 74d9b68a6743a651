"""The command line's tables and progress bar. No text is interpreted as markup or as controls."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table

from compressor.core.escaping import escape_control_characters
from compressor.core.progress import ProgressCallback
from compressor.reporting.descriptions import describe_gain, describe_goal, describe_quantized_dense
from compressor.reporting.schema import Report

SPEEDUP_HEADER = "Speed-up (95% interval)"


@contextmanager
def show_progress_bar(is_shown: bool) -> Iterator[ProgressCallback]:
    """Yield a callback that updates a bar on stderr, or prints each stage if that is no TTY."""
    console = _create_console(stderr=True, quiet=not is_shown)
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TimeElapsedColumn()
    with Progress(*columns, console=console, transient=True, refresh_per_second=2) as bar:
        task_id = bar.add_task("Starting", total=1.01)  # rich stops the timer of a complete bar

        def update_bar(stage: str, fraction: float) -> None:
            stage = escape_control_characters(stage)
            if not console.is_terminal and stage != bar.tasks[0].description:
                console.print(stage)
            bar.update(task_id, description=stage, completed=min(fraction, 1))

        yield update_bar


def show_report(report: Report) -> None:
    """Print the summary of a run. A missed goal is left to the caller, for stderr."""

    def format_row(title: str, key: str, unit: float = 1, digits: int = 3) -> list[str]:
        return [title, *(f"{report[side][key] / unit:.{digits}f}" for side in ("dense", "model"))]

    rows = [
        format_row("Median latency, ms", "median_ms"),
        format_row("95th percentile, ms", "p95_ms"),
        [SPEEDUP_HEADER, "", _format_speedup(report["model"])],
        format_row("MACs, millions", "macs", 1e6, 2),
        format_row("Parameters, millions", "params", 1e6),
        format_row("File, MB", "bytes", 1e6, 2),
    ]
    for split_name, score in report["scores"].items():
        suffix = " (estimate)" if score["is_estimate"] else ""
        title = f"{score['metric']} on {score['examples']} {split_name} examples{suffix}"
        title = title[0].upper() + title[1:]
        rows.append([title, f"{score['dense']:.2f}", f"{score['value']:.2f}"])
    headers = ["", "dense.onnx", "model.onnx"]
    if quantized := describe_quantized_dense(report):
        headers.insert(2, "dense, INT8")
        val_row = len(rows) - len(report["scores"])
        cells = {
            0: f"{quantized['median_ms']:.3f}",
            2: f"{quantized['speedup']:.2f}×",
            val_row: f"{quantized['val']:.2f}",
        }
        for index, row in enumerate(rows):
            row.insert(2, cells.get(index, ""))
    _print_table(headers, rows)
    if report["sizes"]:
        rows = [
            [size["file"], _format_speedup(size)]
            + [f"{score['value']:.2f}" for score in size["scores"].values()]
            for size in (*report["sizes"], report["model"] | {"scores": report["scores"]})
        ]
        _print_table(["File", SPEEDUP_HEADER, *report["scores"]], rows)
    _print_line(describe_gain(report))
    if report["goal"]["met"]:
        _print_line(f"{describe_goal(report['goal'])}.")
    for note in report["notes"]:
        _print_line(note)


def show_bench(results: list[dict[str, Any]]) -> None:
    """Print the results of `benchmark_files`."""
    metric_names = [results[0]["metric"]] if "metric" in results[0] else []
    rows = [
        [row["file"], f"{row['median_ms']:.3f}", f"{row['p95_ms']:.3f}", _format_speedup(row)]
        + [f"{row['value']:.2f}" for _ in metric_names]
        for row in results
    ]
    _print_table(["File", "Median, ms", "95th, ms", SPEEDUP_HEADER, *metric_names], rows)


def show_prunable_units(summary: dict[str, Any]) -> None:
    """Print the result of `summarize_prunable_units`."""
    _print_line(f"{summary['macs']:,} MACs, {summary['params']:,} parameters")
    rows = [
        [family["name"], family["kind"], str(family["units"]), f"{family['macs_share']:.1%}"]
        for family in summary["families"]
    ]
    _print_table(["Can be cut", "Kind", "Units", "MACs touched"], rows, text_column_count=2)
    _print_table(["Frozen", "Why"], list(map(list, summary["frozen"].items())), text_column_count=2)


def _create_console(**options: Any) -> Console:
    return Console(markup=False, highlight=False, emoji=False, **options)


def _print_line(text: str) -> None:
    _create_console().print(escape_control_characters(text))


def _print_table(headers: list[str], rows: list[list[str]], text_column_count: int = 1) -> None:
    """The first `text_column_count` columns are aligned left, and the others right."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for index, header in enumerate(map(escape_control_characters, headers)):
        is_text = index < text_column_count
        table.add_column(header, justify="left" if is_text else "right", overflow="fold")
    for row in rows:
        table.add_row(*map(escape_control_characters, row))
    _create_console().print(table)


def _format_speedup(timing: dict[str, Any]) -> str:
    low, high = timing["speedup_interval"]
    return f"{timing['speedup']:.2f}× ({low:.2f} to {high:.2f})"

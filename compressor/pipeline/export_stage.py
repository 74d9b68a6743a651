"""Export, verify and measure the result. Every reported figure is measured on a delivered file."""

from pathlib import Path
from typing import Any

from compressor.analysis.units import Analysis
from compressor.core.measurement_cache import describe_machine
from compressor.core.memory import reclaim_memory
from compressor.core.progress import ProgressCallback
from compressor.frontends.exported_program import save_program
from compressor.graph.network import Network
from compressor.reporting import statistics
from compressor.reporting.goal_evaluation import evaluate_goal
from compressor.reporting.html_report import render_report
from compressor.reporting.schema import REPORT_FORMAT, ClassResult, Report
from compressor.search.file_transforms import transform_file
from compressor.search.rounds import CandidateRound, select_fastest
from compressor.storage import run_directory
from compressor.storage.state_file import RunState
from compressor.tasks.file_scoring import FileScorer
from compressor.tasks.scoring import CLASS_DROP_FACTOR, Scores
from compressor.tasks.task_data import TaskData
from compressor.transforms.quantization import Quantization
from exporters.profile import profile_operators, require_provider
from exporters.resizing import resize_batch
from exporters.runtime import Session
from exporters.signature import Inputs
from exporters.target import Target
from exporters.verified import write_verified

UNSTRUCTURED_NOTE = (
    "Single weights were zeroed. The file is smaller, but dense kernels gain no speed from it."
)
NO_TRAINING_NOTE = (
    "The training budget ran out before the first step, so nothing was learned: "
    "increase --time or --epochs."
)
NO_INT8_NOTE = "No INT8 variant was both faster and accurate enough."
UNCUT_NOTE = "No cut was both within the accuracy limit and faster, so the model is not cut."
TIMING_SECONDS = 3


def deliver_model(
    state: RunState,
    task_data: TaskData,
    dense_path: Path,
    directory: Path,
    progress: ProgressCallback,
) -> Report:
    """Write the ONNX files and the reports of `state` into `directory`, and return the report."""
    settings, record, target = state.settings, state.record, state.settings.deployment.target
    progress("Exporting and verifying", 1)
    size_goals = settings.goal.speedups[: len(state.earlier_sizes)]
    paths = [directory / run_directory.get_size_filename(speedup) for speedup in size_goals]
    paths.append(directory / run_directory.MODEL_FILENAME)
    networks = zip([*state.earlier_sizes, state.network], paths, strict=True)
    parity_error = max(_export_network(network, path, state) for network, path in networks)
    inputs = resize_batch(state.network.example, settings.deployment.batch)
    notes = [*record.notes]
    notes += [NO_TRAINING_NOTE] if record.step_count == 0 else []
    notes += [UNSTRUCTURED_NOTE] if settings.transforms.unstructured else []
    scorer = FileScorer(task_data, dense_path, settings.deployment.provider)
    float32_paths = []
    for path in paths:
        progress("Optimizing the file", 1)
        transformed = path.with_name("transformed.onnx")
        float32_paths.append(path)
        if file_transforms := transform_file(path, transformed, scorer, inputs, settings):
            float32_paths[-1] = path.replace(run_directory.get_float32_path(path))
            transformed.replace(path)
    if int8 := file_transforms.get(Quantization.name):
        int8["float32_val"] = scorer.score_file(float32_paths[-1]).value
    elif settings.deployment.int8:
        notes.append(NO_INT8_NOTE)

    progress("Timing", 1)
    require_provider(paths[-1], inputs, target)
    timings = _time_files([dense_path, *paths, *float32_paths], inputs, target)
    float32_speedups = [timings[path]["speedup"] for path in float32_paths]
    analysis = Analysis(state.network, settings.transforms.keep)
    dense = timings[dense_path] | record.dense_size
    model = timings[paths[-1]] | statistics.measure_model_size(
        analysis, settings.transforms.unstructured
    )
    for result, path in ((dense, dense_path), (model, paths[-1])):
        result["time_by_operator"] = profile_operators(path, inputs, target)

    progress("Scoring", 1)
    scores = {
        split: [scorer.score_file(path, split) for path in (dense_path, *paths)]
        for split in task_data.splits.get_scored_splits()
    }
    *size_scores, model_scores = (
        _summarize_splits(scores, index, task_data, record.metadata.labels)
        for index in range(1, len(paths) + 1)
    )
    candidates = [entry for entry in record.rounds if isinstance(entry, CandidateRound)]
    if candidates and select_fastest(candidates) == 0:
        notes.append(UNCUT_NOTE)
    report = {
        "format": REPORT_FORMAT,
        "dense": dense,
        "model": model,
        "scores": model_scores,
        "gain": statistics.split_speedup(
            model["speedup"], float32_speedups[-1], record.exact_speedup
        ),
        "int8": int8,
        "sizes": [
            timings[path] | {"asked": speedup, "scores": split_scores}
            for speedup, path, split_scores in zip(size_goals, paths, size_scores, strict=False)
        ],
        "prediction": record.prediction and record.prediction.to_report_entry(),
        "notes": notes,
        "timed_at": {name: list(x.shape) for name, x in inputs.items()},
        "checks": {
            "dense_vs_onnx_error": record.dense_onnx_error,
            "model_vs_onnx_error": parity_error,
        },
        "rounds": [x.to_report_entry() for x in record.rounds if x not in candidates],
        "candidates": [candidate.to_report_entry() for candidate in candidates],
        "speedups_tried": record.speedups_tried,
        "frozen": record.frozen_layers,
        "settings": settings.to_options(),
        "machine": describe_machine(),
    }
    collapsed_class = _find_collapsed_class(scores["val"][-1], scores["val"][0], state)
    goal = evaluate_goal(settings, report, analysis, float32_speedups, collapsed_class)
    report = {"goal": goal, **report}
    run_directory.write_json(directory / run_directory.JSON_REPORT_FILENAME, report)
    page = render_report(report, record.metadata, task_data.task, inputs)
    (directory / run_directory.HTML_REPORT_FILENAME).write_text(page, "utf-8")
    return report


def _export_network(network: Network, path: Path, state: RunState) -> float:
    """Write the verified ONNX file and its .pt2 file, and return the relative parity error."""
    reclaim_memory(network)
    program, settings, metadata = network.export_program(), state.settings, state.record.metadata
    error = write_verified(
        program,
        path,
        settings.deployment.opset,
        metadata.to_onnx_metadata(),
        settings.transforms.unstructured,
    )
    save_program(program, metadata, path.with_suffix(".pt2"))
    return error


def _time_files(paths: list[Path], inputs: Inputs, target: Target) -> dict[Path, dict[str, Any]]:
    """Time each distinct file against the first one."""
    paths = list(dict.fromkeys(paths))
    runs = [(Session(path, target), inputs) for path in paths]
    return dict(zip(paths, statistics.measure_latencies(paths, runs, TIMING_SECONDS), strict=True))


def _summarize_splits(
    scores: dict[str, list[Scores]], file_index: int, task_data: TaskData, class_names: list[str]
) -> dict[str, dict[str, Any]]:
    """Return the `scores` entry of report.json for the file at `file_index`."""
    summaries = {}
    for name, file_scores in scores.items():
        baseline = file_scores[0]
        dense = baseline.compare(baseline)
        summaries[name] = {
            "dense": dense.value,
            "dense_interval": dense.interval,
            **statistics.summarize_scores(file_scores[file_index], baseline, class_names),
            "guided_choices": name == "val",
            "is_estimate": name == "val" and task_data.splits.val_is_slice,
        }
    return summaries


def _find_collapsed_class(scores: Scores, baseline: Scores, state: RunState) -> ClassResult | None:
    """Return the class that has lost more than `--max-drop` allows a single class, if any."""
    allowed, worst = state.settings.goal.allowed_drop, scores.find_worst_class(baseline)
    if allowed and worst and worst.lower_bound > CLASS_DROP_FACTOR * allowed:
        return statistics.summarize_class(worst, state.record.metadata.labels)
    return None

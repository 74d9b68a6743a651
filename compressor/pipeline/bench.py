"""`gatecut bench`: compare the latency and accuracy of ONNX files with those of the first one."""

from collections import ChainMap
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from compressor.core.metadata import ModelMetadata
from compressor.core.settings import Settings
from compressor.core.sources import resolve_existing_file
from compressor.data.reader import DataReader
from compressor.pipeline.capture import DEFAULT_SEQUENCE_LENGTH
from compressor.reporting import statistics
from compressor.reporting.schema import ScoreResult
from compressor.tasks.scoring import score_sessions
from compressor.tasks.selection import infer_task
from compressor.tasks.task import TaskSample
from compressor.tasks.task_data import LabelTransform
from exporters.errors import InputError, wrap_input_errors
from exporters.nesting import get_parameter_name
from exporters.profile import require_provider
from exporters.resizing import resize_batch
from exporters.runtime import Session
from exporters.signature import ForwardSignature, Inputs

TIMING_SECONDS = 3
SAMPLE_SIZE = 32


def benchmark_files(
    files: list[str], source: str | None, settings: Settings
) -> list[dict[str, Any]]:
    """Return one result for each of `files`, with scores if `source` names data."""
    paths, deployment = [Path(file) for file in files], settings.deployment
    sessions = [Session.open(resolve_existing_file(path), deployment.target) for path in paths]
    if deployment.length and not _has_dynamic_length(sessions[0]):
        raise InputError(f"--length does not apply: no input of {files[0]} has a dynamic length")
    inputs = sessions[0].create_dummy_inputs(
        deployment.batch, deployment.length or DEFAULT_SEQUENCE_LENGTH
    )
    scores: Sequence[Mapping[str, Any]] = [{} for _ in paths]
    with wrap_input_errors("the files do not all run on these inputs"):
        if source:
            scores, sample = _score_files(sessions, list(inputs), source, settings)
            if not deployment.length and all(x.is_floating_point() for x in sample.values()):
                inputs = resize_batch(sample, deployment.batch)
        for path in paths:
            require_provider(path, inputs, deployment.target)
        runs = [(session, inputs) for session in sessions]
        timings = statistics.measure_latencies(paths, runs, TIMING_SECONDS)
    results = zip(timings, scores, files, strict=True)
    return [{**timing, **score, "file": file} for timing, score, file in results]


def _has_dynamic_length(session: Session) -> bool:
    sizes = [size for value in session.runtime.get_inputs() for size in value.shape[1:]]
    return not all(isinstance(size, int) for size in sizes)


def _score_files(
    sessions: list[Session], input_names: list[str], source: str, settings: Settings
) -> tuple[list[ScoreResult], Inputs]:
    """Return each session's score on `source`, and one batch of its inputs."""
    # dense.onnx has no metadata, so take each key from the first file that has it.
    entries = ChainMap(*(s.runtime.get_modelmeta().custom_metadata_map for s in sessions))
    metadata = ModelMetadata.from_onnx_metadata(entries)
    parameters = list(dict.fromkeys(map(get_parameter_name, input_names)))
    data = DataReader(ForwardSignature(parameters, len(parameters)), metadata, settings)(source)
    inputs, labels = next(data.iterate_batches(SAMPLE_SIZE, seed=0))
    sample = TaskSample.from_batch(inputs, sessions[0](inputs), labels, metadata)
    task = infer_task(sample, metadata.task)
    transform = LabelTransform(task, sample.output.shape, metadata.class_indices, "scored")
    scores = score_sessions(sessions, replace(data, transform_labels=transform), task)
    results = [statistics.summarize_scores(each, scores[0], metadata.labels) for each in scores]
    return results, inputs

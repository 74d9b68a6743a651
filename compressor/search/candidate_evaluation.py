"""Export, quantize, time and score a network, as the export stage would deliver it."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from compressor.core.measurement_cache import MeasurementCache, compute_digest
from compressor.core.memory import reclaim_memory
from compressor.core.settings import Settings
from compressor.graph.network import Network
from compressor.search.file_transforms import transform_file
from compressor.search.rounds import CandidateRound, Int8Coverage
from compressor.search.size_prediction import estimate_drop
from compressor.tasks.file_scoring import FileScorer
from exporters.latency import MIN_ROUNDS_FOR_MEDIAN, compare_latencies
from exporters.resizing import resize_batch
from exporters.runtime import Session
from exporters.signature import Inputs
from exporters.verified import write_verified

TIMING_SECONDS = 2
MIN_INT8_SPEEDUP = 1.2
"""Below this, the float32 file is scored, as timing noise could make the export stage keep it."""


@dataclass(frozen=True)
class _CandidateFile:
    path: Path
    speedup: float
    int8: Int8Coverage


@dataclass(frozen=True)
class CandidateEvaluator:
    scorer: FileScorer
    settings: Settings
    measurements: MeasurementCache

    def evaluate_uncut(self, network: Network) -> CandidateRound:
        """Evaluate the fastest file of the uncut `network` that is within the accuracy limit."""
        with self._export_temporarily(network) as path:
            file = self._select_file(network, path, "partial")
            if file.int8 == "none":  # it is verified to equal the dense file, which is scored
                file = replace(file, path=self.scorer.dense_path)
            return self._score_candidate(file, progress=0.0, cost_fraction=1.0)

    def evaluate_cut(
        self, network: Network, progress: float, cost_fraction: float, int8: Int8Coverage
    ) -> CandidateRound:
        """Evaluate `network` with the `int8` that suited the uncut model."""
        with self._export_temporarily(network) as path:
            return self._score_candidate(
                self._select_file(network, path, int8), progress, cost_fraction
            )

    @contextmanager
    def _export_temporarily(self, network: Network) -> Iterator[Path]:
        reclaim_memory(network)
        with tempfile.TemporaryDirectory(dir=self.scorer.dense_path.parent) as directory:
            path = Path(directory, "candidate.onnx")
            write_verified(network.export_program(), path, self.settings.deployment.opset, {})
            yield path

    def _select_file(self, network: Network, path: Path, int8: Int8Coverage) -> _CandidateFile:
        """Return the file at `path` or its INT8 form. Only "partial" scores the variants."""
        inputs = resize_batch(network.example, self.settings.deployment.batch)
        transformed, details = path.with_stem("transformed"), {}
        if int8 != "none":
            is_accurate = None if int8 == "partial" else lambda _: True
            details = transform_file(
                path, transformed, self.scorer, inputs, self.settings, is_accurate
            )
        paths = [path, transformed] if details else [path]
        key = f"speed-ups of {compute_digest(network.compute_fingerprint(), len(paths))}"
        speedups = self.measurements.get_or_measure(key, lambda: self._time_files(paths, inputs))
        if speedups[-1] < MIN_INT8_SPEEDUP * speedups[0]:
            return _CandidateFile(path, speedups[0], "none")
        is_partial = any(entry.get("layers_in_float32") for entry in details.values())
        return _CandidateFile(transformed, speedups[-1], "partial" if is_partial else "full")

    def _time_files(self, paths: list[Path], inputs: Inputs) -> list[float]:
        target = self.settings.deployment.target
        runs = [(Session(path, target), inputs) for path in (self.scorer.dense_path, *paths)]
        latencies = compare_latencies(runs, TIMING_SECONDS, MIN_ROUNDS_FOR_MEDIAN)
        return [latency.speedup for latency in latencies[1:]]

    def _score_candidate(
        self, file: _CandidateFile, progress: float, cost_fraction: float
    ) -> CandidateRound:
        scores, baseline = self.scorer.score_file(file.path), self.scorer.score_dense()
        drop_bound = scores.compute_drop_bound(baseline, self.settings.goal.confidence)
        return CandidateRound(
            progress=progress,
            cost_fraction=cost_fraction,
            speedup=file.speedup,
            int8=file.int8,
            drop=baseline.value - scores.value,
            drop_bound=drop_bound,
            expected_drop=estimate_drop(scores, baseline),
            passes=scores is baseline or drop_bound <= self.settings.goal.primary[1],
        )

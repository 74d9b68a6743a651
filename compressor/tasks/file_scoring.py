"""Score ONNX files against the dense file, running each distinct file once on each split."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

import onnx
import torch

from compressor.tasks.scoring import Scores, score_sessions
from compressor.tasks.task_data import TaskData
from exporters.files import get_external_data_path
from exporters.runtime import Session
from exporters.target import Target


@dataclass(frozen=True)
class FileScorer:
    task_data: TaskData
    dense_path: Path
    provider: str

    def score_file(self, path: Path, split: str = "val") -> Scores:
        """Return the per-example scores of the file at `path`, cached by its content."""
        task, cache = self.task_data.task, self.task_data.score_cache
        data = self.task_data.splits.get_scored_splits()[split]
        if (key := (split, _hash_file(path))) not in cache:
            needs_dense = task.requires_dense_outputs(data.is_labeled)
            paths = list(dict.fromkeys([self.dense_path, path] if needs_dense else [path]))
            target = Target(torch.get_num_threads(), self.provider)
            results = score_sessions([Session(file, target) for file in paths], data, task)
            cache[key] = results[-1]
            if len(paths) > 1:
                cache[split, _hash_file(self.dense_path)] = results[0]
        return cache[key]

    def score_dense(self, split: str = "val") -> Scores:
        return self.score_file(self.dense_path, split)


def _hash_file(path: Path) -> str:
    """Hash the graph and its weights. The metadata, which changes no output, is left out."""
    digest = hashlib.sha256(onnx.load(path, load_external_data=False).graph.SerializeToString())
    if (weights_path := get_external_data_path(path)).exists():
        with weights_path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()

"""The training, validation and test data of a run."""

import itertools
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from compressor.core.sources import make_absolute
from compressor.data.dataset import DataSplit
from compressor.data.duplicates import compute_example_keys
from compressor.data.reader import DataReader
from compressor.data.summary import summarize_split
from compressor.data.table import format_names
from exporters.errors import InputError

MIN_TRAINING_EXAMPLES = 3
MAX_SLICE_SIZE = 1000
MAX_SLICE_SIZE_FOR_BOUND = 3000
"""With an accuracy goal, whose confidence bound needs more examples."""
MAX_COUNTED_EXAMPLES = max(10 * MAX_SLICE_SIZE, 5 * MAX_SLICE_SIZE_FOR_BOUND)
"""More distinct examples than this do not enlarge the slice."""
KEYS_PER_CHUNK = 65536


@dataclass(frozen=True)
class Splits:
    train: DataSplit
    val: DataSplit
    test: DataSplit | None
    val_is_slice: bool
    """Whether `val` was drawn from the training source."""
    class_names: tuple[str, ...] = ()
    """The name of each output class, if known."""

    @classmethod
    def open(cls, sources: dict[str, Any], reader: DataReader) -> "Splits":
        """Read `sources`, keyed by "train", "val" and "test". Only "train" is required."""
        given = {
            name: reader(source, is_training=name == "train")
            for name, source in sources.items()
            if source is not None
        }
        if reader.version > 1:
            reader.require_ignored_fields(given.values())
        reader.notes.extend(_describe_repeated_sources(sources))
        train, val = given["train"], given.get("val")
        if val is None:
            train, val = _draw_validation_slice(train, reader)
        return cls(train, val, given.get("test"), "val" not in given, tuple(reader.metadata.labels))

    def get_scored_splits(self) -> dict[str, DataSplit]:
        return {"val": self.val, **({"test": self.test} if self.test else {})}

    def get_named_splits(self) -> dict[str, DataSplit]:
        return {"train": self.train, **self.get_scored_splits()}

    def describe(self) -> list[str]:
        """Summarize what was read: one line for each split, and one for the class order."""
        lines = [
            f"val: {len(data)} distinct examples held out from train"
            if name == "val" and self.val_is_slice
            else summarize_split(name, data).describe()
            for name, data in self.get_named_splits().items()
        ]
        return lines + [f"classes: {format_names(self.class_names)}"] * bool(self.class_names)


def _describe_repeated_sources(sources: dict[str, Any]) -> list[str]:
    """Return a note for each scored split whose file or directory is also an earlier split's."""
    paths = {
        name: Path(source).resolve()
        for name, source in sources.items()
        if isinstance(source, str | os.PathLike) and Path(source).exists()
    }
    return [
        f"The {later} data is the {earlier} data, so the {later} scores are not independent."
        for earlier, later in itertools.combinations(("train", "val", "test"), 2)
        if earlier in paths and paths[earlier] == paths.get(later)
    ]


def _draw_validation_slice(data: DataSplit, reader: DataReader) -> tuple[DataSplit, DataSplit]:
    """Return the training and validation parts of `data`, which share no example.

    The slice takes the first distinct examples in a seeded order; all their copies leave the
    training part. Duplicates would understate the confidence bound and leak into training.
    """
    if len(data) < MIN_TRAINING_EXAMPLES:
        raise InputError(f"{len(data)} training examples are too few")
    data = replace(data, rows=data.shuffle_rows(reader.settings.training.seed))
    keys = compute_example_keys(data) if reader.version > 1 else np.arange(len(data))
    first_indices = _find_first_occurrences(keys, MAX_COUNTED_EXAMPLES)
    if len(first_indices) == 1:
        # No disjoint slice exists. One example is too few to confirm any accuracy goal.
        return replace(data, rows=data.rows[1:]), replace(data, rows=data.rows[:1])
    size = min(len(first_indices) // 10, MAX_SLICE_SIZE)
    if reader.settings.goal.allowed_drop:
        size = min(len(first_indices) // 5, MAX_SLICE_SIZE_FOR_BOUND)
    held_out = first_indices[: max(size, 1)]
    is_held_out = np.concatenate([np.isin(chunk, keys[held_out]) for chunk in _split_keys(keys)])
    training_rows = torch.from_numpy(data.rows.numpy()[~is_held_out])
    return replace(data, rows=training_rows), replace(data, rows=data.rows[held_out])


def _find_first_occurrences(keys: np.ndarray, limit: int) -> list[int]:
    """Return the index at which each distinct key first occurs, for the first `limit` keys."""
    first_indices: dict[int, int] = {}
    chunks = (chunk.tolist() for chunk in _split_keys(keys))
    for index, key in enumerate(itertools.chain.from_iterable(chunks)):
        first_indices.setdefault(key, index)
        if len(first_indices) == limit:
            break
    return list(first_indices.values())


def _split_keys(keys: np.ndarray) -> list[np.ndarray]:
    """Sorting all keys at once would take several times the memory of a narrow table."""
    return np.array_split(keys, len(keys) // KEYS_PER_CHUNK + 1)


def resolve_named_sources(sources: dict[str, Any]) -> dict[str, str]:
    """Return the sources given by name, in a form that opens from any working directory."""
    named = {name: s for name, s in sources.items() if isinstance(s, str | os.PathLike)}
    return {name: make_absolute(os.fspath(source)) for name, source in named.items()}

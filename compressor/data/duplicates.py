"""Find the examples of a split that have equal inputs, by 64-bit content hashes."""

import hashlib
import math
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import default_collate

from compressor.data.arrays import ArrayDataset
from compressor.data.columns import TextDataset
from compressor.data.dataset import EXAMPLE_OVERHEAD_ELEMENTS, DataSplit
from compressor.data.images import ImageDataset
from exporters.errors import wrap_input_errors

ELEMENTS_PER_BATCH = 250_000
MAX_BATCH_SIZE = 1024
MAX_LAZY_ELEMENTS = 200_000_000
"""A larger `Dataset` is not read for this check, because one pass over it may take hours."""
FILE_PREFIX_BYTES = 4096


def compute_example_keys(data: DataSplit) -> np.ndarray:
    """Return an int64 array [len(data)] that is equal for the rows of `data` with equal inputs.

    A `Dataset` above `MAX_LAZY_ELEMENTS` is compared by row index only. Each index is read once,
    so that random augmentation cannot hide a sampler's repeats.
    """
    if isinstance(data.dataset, ArrayDataset):  # its rows are constant, and may be very many
        return _hash_contents(_iterate_row_bytes(data), len(data))
    rows, inverse = data.rows.unique(return_inverse=True)
    data, dataset = replace(data, rows=rows), data.dataset
    contents: Iterable[Any]
    with wrap_input_errors("the data cannot be read"):
        if isinstance(dataset, TextDataset):
            texts = list(zip(*dataset.columns, strict=True))
            contents = (repr(texts[row]).encode() for row in rows.tolist())
        elif isinstance(dataset, ImageDataset) and dataset.files:
            contents = _iterate_file_digests([dataset.files[row] for row in rows.tolist()])
        elif (isinstance(dataset, list) and data.collate is default_collate) or (
            len(data) * (_count_elements(data) + EXAMPLE_OVERHEAD_ELEMENTS) <= MAX_LAZY_ELEMENTS
        ):
            contents = _iterate_example_bytes(data)
        else:
            return inverse.numpy()
        return _hash_contents(contents, len(rows))[inverse.numpy()]


def _hash_contents(contents: Iterable[Any], count: int) -> np.ndarray:
    digests = (hashlib.sha256(content).digest()[:8] for content in contents)
    return np.fromiter((int.from_bytes(digest, signed=True) for digest in digests), np.int64, count)


def _view_bytes(tensor: Tensor) -> np.ndarray:
    return tensor.detach().cpu().numpy().reshape(-1).copy().view(np.uint8)


def _iterate_row_bytes(data: DataSplit) -> Iterator[np.ndarray]:
    batch_size = min(math.ceil(ELEMENTS_PER_BATCH / _count_elements(data)), MAX_BATCH_SIZE)
    for inputs, _ in data.iterate_batches(batch_size):
        yield from np.hstack([_view_bytes(x).reshape(len(x), -1) for x in inputs.values()])


def _iterate_example_bytes(data: DataSplit) -> Iterator[bytes]:
    """Read one example at a time: larger batches are padded, or reordered by shape."""
    for inputs, _ in data.iterate_batches(1):
        yield b"".join(repr(x.shape).encode() + _view_bytes(x).tobytes() for x in inputs.values())


def _iterate_file_digests(paths: Sequence[Path]) -> Iterator[bytes]:
    """Read a whole file only if another has the same size and prefix."""
    prefixes = []
    for path in paths:
        with path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            prefixes.append(hashlib.sha256(b"%d " % size + file.read(FILE_PREFIX_BYTES)).digest())
    counts = Counter(prefixes)
    for path, prefix in zip(paths, prefixes, strict=True):
        yield prefix if counts[prefix] == 1 else path.read_bytes()


def _count_elements(data: DataSplit) -> int:
    """Return the number of input elements in the first example."""
    inputs, _ = next(data.iterate_batches(1))
    return max(sum(x.numel() for x in inputs.values()), 1)

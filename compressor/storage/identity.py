"""The identity of a run: its settings, and digests of its model, teacher and data.

Keys and digests are stored with the run, so neither may change. A new check gets a new key, which
is not compared if the stored identity lacks it.
"""

import hashlib
import itertools
import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves
from torch.utils.data import Subset

from compressor.core.randomness import fork_random_state
from compressor.core.settings import OPTIONS, PROCESS_OPTIONS, Settings
from compressor.core.settings.declaration import format_flag
from compressor.data.arrays import ArrayDataset
from compressor.data.columns import TextDataset
from compressor.data.dataset import DataSplit
from compressor.data.images import ImageDataset
from compressor.data.splits import Splits
from compressor.graph.network import Network
from compressor.storage.checksums import compute_file_checksum, view_as_bytes
from compressor.storage.state_file import RunState
from exporters.errors import InputError

Identity = dict[str, str]

SAMPLED_EXAMPLE_COUNT = 256
MAX_HASHED_EXAMPLE_COUNT = 10_000
MAX_HASHED_ELEMENT_COUNT = 10_000_000
MAX_HASHED_FILE_BYTES = 1_000_000_000
"""These limits keep the digest of a split that is not in memory to about a second."""


def compute_run_identity(
    settings: Settings, model: Network, teacher: Network | None, splits: Splits
) -> Identity:
    options = {k: v for k, v in settings.to_options().items() if k not in PROCESS_OPTIONS}
    options["time"] = None if settings.training.epochs else settings.training.seconds
    identity = {format_flag(name): json.dumps(value) for name, value in options.items()}
    identity["the model"] = _hash_network(model)
    identity["the teacher"] = _hash_network(teacher) if teacher and teacher is not model else ""
    return identity | compute_data_identity(splits)


def compute_stage_identity(state: RunState, splits: Splits) -> Identity:
    """Compute the identity of the `cut` stage, which starts from `state`."""
    return compute_run_identity(state.settings, state.network, state.teacher, splits)


def compute_data_identity(splits: Splits) -> Identity:
    identity = {}
    for name, split in splits.get_named_splits().items():
        identity[f"the {name} data"] = _hash_data(split)
        identity[f"the selection of {name} rows"] = _hash_values(_list_row_indices(split))
        if not isinstance(split.dataset, ArrayDataset | TextDataset):
            identity[f"the content of the {name} data"] = _hash_lazy_content(split)
    return identity


def require_same_identity(stored: Identity, current: Identity, directory: Path) -> None:
    """Raise `InputError`, naming each difference, unless the run in `directory` can be resumed."""
    # A stored identity lacks the options that are newer than it, and a test split it did not have.
    defaults = {format_flag(name): json.dumps(option.default) for name, option in OPTIONS.items()}
    implied = {key: x for key, x in (defaults | {"the test data": ""}).items() if key in current}
    if differences := _describe_differences(implied | stored, current):
        raise InputError(f"cannot resume {directory}: {differences}")


def require_same_data(stored: Identity, splits: Splits, directory: Path) -> None:
    """Raise `InputError` unless `splits` are those that the run in `directory` was trained on."""
    current = compute_data_identity(splits)
    stored = {key: digest for key, digest in stored.items() if key in current}
    if differences := _describe_differences(stored, current):
        raise InputError(
            f"cannot continue {directory}: {differences}. Restore the data, or start a new run"
        )


def _describe_differences(stored: Identity, current: Identity) -> str:
    def format_value(value: str) -> str:
        return "not set" if value in ("null", "[]") else value

    return "; ".join(
        f"{key} was {format_value(value)} and is {format_value(current.get(key, 'null'))}"
        if key.startswith("--")
        else f"{key} has changed"
        for key, value in stored.items()
        if current.get(key) != value
    )


def _hash_network(network: Network) -> str:
    return _hash_values([network.compute_fingerprint(), *network.get_tensors().values()])


def _hash_data(split: DataSplit) -> str:
    """Hash all of a dataset in memory, or the length and a sample of any other."""
    if isinstance(split.dataset, ArrayDataset):
        return _hash_values(tree_leaves(split.dataset.arrays))
    if isinstance(split.dataset, TextDataset):
        return _hash_values([*itertools.chain(*split.dataset.columns), split.dataset.labels])
    sample = split.split(SAMPLED_EXAMPLE_COUNT, seed=0)[1].iterate_batches(16)
    return _hash_values(itertools.chain([len(split)], *map(tree_leaves, sample)))


def _list_row_indices(split: DataSplit) -> Iterator[Tensor]:
    """Yield the rows that a sampler or the validation slice selects, and those of any `Subset`."""
    yield split.rows
    dataset = split.dataset
    while isinstance(dataset, Subset):
        yield torch.as_tensor(dataset.indices)
        dataset = dataset.dataset


def _hash_lazy_content(split: DataSplit) -> str:
    """Hash as much of a dataset that is read on demand as the limits allow."""
    if isinstance(split.dataset, ImageDataset) and (files := split.dataset.files):
        rows, labels = sorted(split.rows.tolist()), split.dataset.labels
        descriptions = _describe_files([files[row] for row in rows])
        return _hash_values([*descriptions, *(labels[row] for row in rows if labels)])
    with fork_random_state():
        return _hash_values(_read_leading_examples(split))


def _describe_files(paths: Sequence[Path]) -> list[Any]:
    """List the checksums of `paths`, or their names and sizes if they are too large to read."""
    sizes = [path.stat().st_size for path in paths]
    if sum(sizes) > MAX_HASHED_FILE_BYTES:
        return [*(path.name for path in paths), *sizes]
    return list(map(compute_file_checksum, paths))


def _read_leading_examples(split: DataSplit) -> Iterator[Any]:
    batch_size, element_count = 16, 0
    batches = split.iterate_batches(batch_size, seed=1)
    for batch in itertools.islice(batches, MAX_HASHED_EXAMPLE_COUNT // batch_size):
        yield from (leaves := tree_leaves(batch))
        element_count += sum(leaf.numel() for leaf in leaves if isinstance(leaf, Tensor))
        if element_count > MAX_HASHED_ELEMENT_COUNT:
            return


def _hash_values(values: Iterable[Any]) -> str:
    digest = hashlib.sha256()
    for value in values:
        if isinstance(value, Tensor):
            digest.update(view_as_bytes(value))
        elif isinstance(value, str | int | float):  # the repr of other objects can hold an address
            digest.update(repr(value).encode())
    return digest.hexdigest()[:16]

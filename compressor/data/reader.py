"""Open any source of data as a `DataSplit` for one model."""

import os
from collections.abc import Iterable, Mapping, Sized
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader, IterableDataset, TensorDataset, default_collate

from compressor.core.metadata import ModelMetadata
from compressor.core.settings import Settings
from compressor.core.settings.data import DataSettings
from compressor.core.sources import call_factory, resolve_existing_file
from compressor.data import images
from compressor.data.arrays import build_array_dataset, read_npz
from compressor.data.column_roles import assign_column_roles
from compressor.data.columns import build_table_dataset
from compressor.data.dataset import DataSplit
from compressor.data.delimited import DELIMITED_SUFFIXES
from compressor.data.fields import FieldSelector
from compressor.data.names import normalize_name
from compressor.data.table import format_names
from compressor.data.table_formats import TABLE_SUFFIXES, read_table
from exporters.errors import InputError, wrap_input_errors
from exporters.signature import ForwardSignature

DATA_VERSION = 2
"""The rules by which a run read its data. A stored run is reopened by the same rules.

Version 1 allows unused fields, assumes a header row, and leaves duplicates in the validation slice.
"""


@dataclass(frozen=True)
class DataReader:
    """Reads the splits of one run. The first split completes `metadata` for the others."""

    signature: ForwardSignature
    metadata: ModelMetadata = field(default_factory=ModelMetadata)
    settings: Settings = field(default_factory=Settings)
    notes: list[str] = field(default_factory=list)
    """Remarks about the data for the report."""
    version: int = DATA_VERSION

    def __post_init__(self) -> None:
        options, metadata = self.settings.data, self.metadata
        metadata.task = options.task or metadata.task
        if options.class_name and not metadata.class_indices:
            if metadata.labels and len(metadata.labels) != len(options.class_name):
                raise InputError(
                    f"--class-name is given {len(options.class_name)} times, "
                    f"but the model has {len(metadata.labels)} classes"
                )
            metadata.labels = list(options.class_name)

    def __call__(self, source: Any, is_training: bool = False) -> DataSplit:
        """Open a command-line data specification, a Dataset, a DataLoader, or arrays."""
        if not isinstance(source, str | os.PathLike):
            return self._wrap_dataset(source)
        spec, options = os.fspath(source), self.settings.data
        path = Path(spec)
        if path.is_dir():
            dataset = images.read_image_directory(path, self.metadata, self.settings, self.notes)
        elif _is_builtin_dataset(spec):
            dataset = images.read_builtin_dataset(spec, is_training, self.metadata, self.settings)
        elif path.suffix.lower() == ".npz":
            return self._wrap_dataset(read_npz(resolve_existing_file(path), options.ignore_column))
        elif path.suffix.lower() in TABLE_SUFFIXES:
            resolve_existing_file(path)
            return self._read_table(path)
        elif ":" in spec or path.suffix == ".py":
            return self._wrap_dataset(call_factory(spec))
        elif path.exists():
            raise InputError(f"{spec} is not a {', '.join(TABLE_SUFFIXES)} or .npz file")
        else:
            raise InputError(f"no such file or directory: {spec}")
        label_column = "none" if options.label_column == "none" else None
        if options.label_column != label_column and self.version > 1:
            raise InputError(f"{spec} holds images, not columns: --label-column can only be none")
        selector = FieldSelector(self.signature, DataSettings(label_column=label_column))
        return DataSplit(dataset, torch.arange(len(dataset)), selector)

    def require_ignored_fields(self, splits: Iterable[DataSplit]) -> None:
        """Raise `InputError` if an `--ignore-column` name is in none of `splits`."""
        if not (requested := self.settings.data.ignore_column):
            return
        found = {normalize_name(name) for data in splits for name in data.get_field_roles().ignored}
        if missing := [name for name in requested if normalize_name(name) not in found]:
            raise InputError(f"--ignore-column: the data has no {format_names(missing)}")

    def _read_table(self, path: Path) -> DataSplit:
        options, is_version_1 = self.settings.data, self.version == 1
        named = [*options.column, *options.ignore_column, *filter(None, [options.label_column])]
        table = read_table(
            path,
            has_header=True if is_version_1 else options.header,
            known_names=[*map(normalize_name, named), *self.metadata.columns],
            is_prose=is_version_1 or bool(options.column),
        )
        with wrap_input_errors(f"{path.name} cannot be read"):
            roles = assign_column_roles(table, self.metadata, options, allows_unused=is_version_1)
            dataset = build_table_dataset(table, roles, self.metadata)
        del table
        pa.default_memory_pool().release_unused()  # NumPy and torch cannot reuse Arrow's pages
        self.metadata.columns = self.metadata.columns or list(roles.inputs)
        rows, selector = torch.arange(len(dataset)), FieldSelector(self.signature)
        return DataSplit(dataset, rows, selector, column_roles=roles)

    def _wrap_dataset(self, source: Any) -> DataSplit:
        selector = FieldSelector(self.signature, self.settings.data, self.version == 1)
        rows, collate = None, default_collate
        if isinstance(getattr(source, "dataset", source), IterableDataset):
            raise InputError("the data must be indexable; an IterableDataset is not")
        if isinstance(source, DataLoader):
            source, rows, collate = source.dataset, _list_sampled_rows(source), source.collate_fn
        if type(source) is TensorDataset and collate is default_collate:
            source = source.tensors
        if isinstance(source, Tensor | np.ndarray):
            source = (source,)
        if isinstance(source, tuple | Mapping):
            source = build_array_dataset(source, selector, self.metadata)
        if not (isinstance(source, Sized) and hasattr(source, "__getitem__")):
            raise InputError(f"the data is a {type(source).__name__}, not a Dataset or DataLoader")
        with wrap_input_errors("the data has no length"):
            rows = torch.arange(len(source)) if rows is None else rows
        if not len(rows):
            raise InputError("the data has no examples")
        return DataSplit(source, rows, selector, collate)


def list_applicable_options(source: Any) -> set[str]:
    """Return the source-specific `DataSettings` fields that affect `source`, without reading it."""
    field_options = {"column", "label_column", "ignore_column", "class_name"}
    if not isinstance(source, str | os.PathLike):
        return field_options
    path = Path(source)
    if path.is_dir() or _is_builtin_dataset(os.fspath(source)):
        return {"label_column", "class_name", "image_size", "mean", "std"}
    return field_options | ({"header"} if path.suffix.lower() in DELIMITED_SUFFIXES else set())


def is_factory_source(spec: str) -> bool:
    """Return whether the data specification `spec` names a function of the user's."""
    return ":" in spec and not (Path(spec).exists() or _is_builtin_dataset(spec))


def _is_builtin_dataset(spec: str) -> bool:
    return spec.removesuffix(":train").removesuffix(":test") in images.BUILTIN_DATASETS


def _list_sampled_rows(loader: DataLoader[Any]) -> Tensor:
    """Return the dataset indices that one pass of `loader` samples, in ascending order."""
    if loader.batch_sampler is None:
        raise InputError("a DataLoader must make batches; this one has batch_size=None")
    with wrap_input_errors("the DataLoader's sampler must yield integer indices"):
        indices = loader.sampler if loader.batch_size else tree_leaves(list(loader.batch_sampler))
        return torch.tensor(sorted(map(int, indices)), dtype=torch.long)

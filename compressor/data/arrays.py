"""Datasets of in-memory arrays: tensors, NumPy arrays, nestings of them, and .npz files."""

import zipfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import keystr, tree_leaves, tree_leaves_with_path, tree_map

from compressor.core.memory_limits import require_memory
from compressor.core.metadata import ModelMetadata
from compressor.data.fields import FieldSelector
from compressor.data.labels import encode_class_labels
from compressor.data.names import LABEL_KEYS, normalize_name
from compressor.data.table import quote_value
from exporters.errors import InputError, wrap_input_errors

CLASS_LIST_NAMES = ("classes", "class names", "label names")


@dataclass(frozen=True)
class ArrayDataset:
    """Tensors that share their first axis, in any nesting. A list of rows indexes a batch."""

    arrays: dict[str, Any] | tuple[Any, ...]
    ignored: tuple[str, ...] = ()
    """The names of the source's arrays that were left out."""

    def __post_init__(self) -> None:
        if len({x.shape[:1] for x in tree_leaves(self.arrays)} | {(len(self),)}) > 1:
            shapes = (
                f"{keystr(key)} {list(x.shape)}" for key, x in tree_leaves_with_path(self.arrays)
            )
            raise InputError(
                f"the data's arrays differ in length: {', '.join(shapes)}; "
                "exclude an array with --ignore-column"
            )

    def __getitem__(self, rows: Any) -> Any:
        rows = torch.as_tensor(rows)
        return tree_map(lambda array: array[rows], self.arrays)

    def __len__(self) -> int:
        return max((len(x) for x in tree_leaves(self.arrays) if x.ndim), default=0)


def read_npz(path: Path, ignored_names: tuple[str, ...]) -> dict[str, np.ndarray | None]:
    """Load the arrays of `path`. Those in `ignored_names` are not loaded, and map to None."""
    ignored = set(map(normalize_name, ignored_names))
    arrays: dict[str, np.ndarray | None] = {}
    with wrap_input_errors(f"{path.name} is not an .npz file"):
        with zipfile.ZipFile(path) as archive:
            require_memory(path, sum(member.file_size for member in archive.infolist()))
        with np.load(path) as archive:
            for name in archive:
                with wrap_input_errors(
                    f"{path.name}: cannot read the array {quote_value(name)}; "
                    "--ignore-column excludes it"
                ):
                    arrays[name] = None if normalize_name(name) in ignored else archive[name]
    return arrays


def build_array_dataset(
    source: Mapping[str, Any] | tuple[Any, ...], selector: FieldSelector, metadata: ModelMetadata
) -> ArrayDataset:
    """Convert `source` to tensors. Text labels become class indices, in any class list's order."""
    if isinstance(source, tuple):
        return ArrayDataset(
            tuple(_convert_arrays(str(index), value) for index, value in enumerate(source))
        )
    options = selector.options
    ignored = set(map(normalize_name, options.ignore_column))
    label_keys = [normalize_name(options.label_column)] if options.label_column else LABEL_KEYS
    arrays, texts = {}, {}
    for name, value in source.items():
        if value is None or normalize_name(str(name)) in ignored:
            continue
        if isinstance(value, np.ndarray) and value.dtype.kind in "USO":
            texts[name] = value
        else:
            arrays[name] = _convert_arrays(str(name), value)
    row_count = len(ArrayDataset(arrays))
    class_lists = {
        name: value.astype(str).tolist()
        for name, value in texts.items()
        if normalize_name(str(name)) in CLASS_LIST_NAMES and _is_distinct_vector(value)
    }
    for name, value in texts.items():
        key = normalize_name(str(name))
        if selector.allows_unused or value.shape[:1] != (row_count,):
            continue
        if key in label_keys and value.ndim == 1:
            spellings, codes = np.unique(value.astype(str), return_inverse=True)
            metadata.labels = metadata.labels or next(iter(class_lists.values()), [])
            arrays[name] = encode_class_labels(spellings.tolist(), codes, metadata)
        elif not (options.column or name in class_lists or key in LABEL_KEYS):
            raise InputError(
                f"the array {quote_value(str(name))} holds text, so it cannot be an input; "
                "exclude it with --ignore-column, or select it with --label-column"
            )
    return ArrayDataset(arrays, tuple(str(name) for name in source if name not in arrays))


def _is_distinct_vector(texts: np.ndarray) -> bool:
    return texts.ndim == 1 and len(set(map(str, texts))) == len(texts)


def _convert_arrays(name: str, value: Any) -> Any:
    """Convert to plain CPU tensors, sharing memory where possible and keeping the nesting."""
    if isinstance(value, Tensor):
        return value.as_subclass(Tensor).detach().cpu()
    if isinstance(value, Mapping):
        return {key: _convert_arrays(f"{name}.{key}", x) for key, x in value.items()}
    if isinstance(value, tuple | list) and any(hasattr(x, "shape") for x in tree_leaves(value)):
        parts = [_convert_arrays(f"{name}[{index}]", x) for index, x in enumerate(value)]
        return parts if isinstance(value, list) else tuple(parts)
    with wrap_input_errors(
        f"the array {quote_value(name)} is not a rectangular array of numbers; "
        "--ignore-column excludes it"
    ):
        array = np.asarray(value)
        return torch.from_numpy(np.require(array, array.dtype.newbyteorder("="), "C"))

"""Assign each field of a collated batch (tuple element or dictionary entry) to its role."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from numbers import Integral, Number
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor
from torch.utils._pytree import tree_leaves

from compressor.core.settings.data import DataSettings
from compressor.data.names import LABEL_KEYS, ROW_ID_NAME, normalize_name
from compressor.data.table import format_names
from exporters.errors import InputError
from exporters.nesting import get_parameter_name
from exporters.signature import ForwardSignature

Fields = dict[str, Any]


class FieldRoles(NamedTuple):
    """The role of every column, array or tuple index of a data source."""

    inputs: tuple[str, ...] = ()
    label: str | None = None
    ignored: tuple[str, ...] = ()


class FieldSelection(NamedTuple):
    arguments: Fields | tuple[Any, ...]
    """The arguments of `forward`, by name or by position."""
    labels: Any
    roles: FieldRoles


@dataclass(frozen=True)
class FieldSelector:
    """Selects the arguments and labels of a batch. Tuple elements are named by their indices.

    An array that is neither an argument, the labels nor a row id is an error, unless the options
    exclude it or `allows_unused` is set.
    """

    signature: ForwardSignature
    options: DataSettings = field(default_factory=DataSettings)
    allows_unused: bool = False

    def select_fields(self, batch: Any) -> FieldSelection:
        if isinstance(batch, Mapping):
            return self._select_entries({str(key): value for key, value in batch.items()})
        elements = batch if isinstance(batch, tuple | list) else [batch]
        return self._select_elements({str(index): x for index, x in enumerate(elements)})

    def _select_elements(self, fields: Fields) -> FieldSelection:
        names = self._list_candidates(fields)
        first = fields[names[0]]
        is_packed = len(names) <= 2 and self._packs_all_arguments(first)
        has_entries = is_packed and isinstance(first, Mapping)
        columns = [] if has_entries else _find_fields(self.options.column, fields)
        unassigned = [name for name in names if name not in columns]
        label = None
        if self._has_label_option() and not (has_entries and len(names) == 1):
            [label] = _find_fields([str(self.options.label_column)], fields)
        elif unassigned and len(names) > (
            1 if is_packed else max(self.signature.required_count, 1)
        ):
            label = unassigned[-1]
        inputs = columns or [name for name in names if name != label]
        if has_entries:
            entries = {str(key): value for key, value in first.items()}
            entries |= {} if label is None else {label: fields[label]}
            selection = self._select_entries(entries, label)
            ignored = (*selection.roles.ignored, *(name for name in fields if name not in names))
            return selection._replace(roles=selection.roles._replace(ignored=ignored))
        arguments = tuple(first) if is_packed else tuple(fields[name] for name in inputs)
        return self._create_selection(arguments, fields, inputs, label)

    def _packs_all_arguments(self, value: Any) -> bool:
        """Whether `value` packs the arguments of `forward`, as opposed to being one of them."""
        names, required_count = self.signature.names, self.signature.required_count
        if isinstance(value, Mapping):
            return required_count <= 1 or any(self._is_parameter(str(key)) for key in value)
        is_sequence = isinstance(value, tuple | list)
        return is_sequence and (not names or required_count <= len(value) <= len(names))

    def _select_entries(self, fields: Fields, label: str | None = None) -> FieldSelection:
        names = self._list_candidates(fields)
        columns = _find_fields(self.options.column, fields)
        if label is None and self._has_label_option():
            [label] = _find_fields([str(self.options.label_column)], fields)
        required = self.signature.names[: self.signature.required_count]
        label_keys = [
            name
            for name in names
            if normalize_name(name) in LABEL_KEYS and name not in (*required, *columns)
        ]
        label = label or min(
            label_keys, key=lambda name: LABEL_KEYS.index(normalize_name(name)), default=None
        )
        # Strings such as file names or untokenized text cannot be inputs.
        arrays = [name for name in names if name != label and _contains_tensors(fields[name])]
        inputs = columns or self._choose_inputs(
            {name: fields[name] for name in arrays if name not in label_keys}
        )
        unused = [
            name
            for name in names
            if name not in (*inputs, label)
            and (
                _contains_numbers(fields[name])
                or (self._is_parameter(name) and fields[name] is not None)
            )
            and not _is_row_id(name, fields[name])
        ]
        if not inputs or (unused and not columns and not self.allows_unused):
            raise InputError(
                f"the data has {format_names(fields)}, but the model takes tensors for "
                f"{format_names(self.signature.names)}, so {format_names(unused or fields)} would "
                "be unused; exclude a field with --ignore-column, or name the inputs with --column "
                "and the labels with --label-column"
            )
        arguments = self._arrange_arguments({name: fields[name] for name in inputs})
        return self._create_selection(arguments, fields, inputs, label)

    def _choose_inputs(self, arrays: Fields) -> list[str]:
        parameters = self.signature.names
        if not parameters:
            return list(arrays)
        named = [name for name in arrays if self._is_parameter(name)]
        if parameters[0] not in map(get_parameter_name, named):
            named[:0] = [name for name in arrays if name in ("x", "X") and name not in named][:1]
        if named or self.signature.required_count > 1:
            return named
        features = [name for name, value in arrays.items() if not _is_row_id(name, value)]
        return features if len(features) == 1 else list(arrays)

    def _arrange_arguments(self, inputs: Fields) -> Fields | tuple[Any, ...]:
        """Entries that name no parameter fill the free parameters in order, or form one dict."""
        if not self.signature.names:
            return inputs
        named = {name: x for name, x in inputs.items() if self._is_parameter(name)}
        unnamed = [x for name, x in inputs.items() if name not in named]
        bound = set(map(get_parameter_name, named))
        free = [name for name in self.signature.names if name not in bound]
        if len(unnamed) > (len(free) if self.options.column else 1):
            return (inputs,)
        return named | dict(zip(free, unnamed, strict=False))

    def _create_selection(
        self, arguments: Any, fields: Fields, inputs: list[str], label: str | None
    ) -> FieldSelection:
        if normalize_name(self.options.label_column or "") == "none":
            label = None
        ignored = tuple(name for name in fields if name not in (*inputs, label))
        labels = None if label is None else fields[label]
        return FieldSelection(arguments, labels, FieldRoles(tuple(inputs), label, ignored))

    def _list_candidates(self, fields: Fields) -> list[str]:
        ignored = set(map(normalize_name, self.options.ignore_column))
        if not (names := [name for name in fields if normalize_name(name) not in ignored]):
            raise InputError("an example has no fields to use as inputs")
        return names

    def _has_label_option(self) -> bool:
        return normalize_name(self.options.label_column or "none") != "none"

    def _is_parameter(self, name: str) -> bool:
        return get_parameter_name(name) in self.signature.names


def _find_fields(requested: list[str] | tuple[str, ...], fields: Fields) -> list[str]:
    """Return the keys of `fields` that the option values `requested` refer to."""
    keys = {normalize_name(name): name for name in fields}
    if missing := [name for name in requested if normalize_name(name) not in keys]:
        raise InputError(f"the data has {format_names(fields)}, but no {format_names(missing)}")
    return [name if name in fields else keys[normalize_name(name)] for name in requested]


def _contains_tensors(value: Any) -> bool:
    return any(isinstance(leaf, Tensor) for leaf in tree_leaves(value))


def _contains_numbers(value: Any) -> bool:
    """A custom `collate_fn` may leave numbers in lists or NumPy arrays."""
    return any(
        leaf.dtype.kind in "biufc"
        if isinstance(leaf, np.ndarray)
        else isinstance(leaf, Tensor | Number)
        for leaf in tree_leaves(value)
    )


def _is_row_id(name: str, value: Any) -> bool:
    if not ROW_ID_NAME.fullmatch(normalize_name(name)):
        return False
    values = value.tolist() if isinstance(value, Tensor | np.ndarray) else value
    return isinstance(values, list | tuple) and all(isinstance(x, Integral) for x in values)

"""Decide which columns of a table are the inputs, the labels and row ids."""

import numpy as np

from compressor.core.metadata import ModelMetadata
from compressor.core.settings.data import DataSettings
from compressor.data.fields import FieldRoles
from compressor.data.names import (
    LABEL_NAMES,
    POSSIBLE_ROW_ID_NAME,
    ROW_ID_NAME,
    ROW_NUMBER_NAME,
    TEXT_NAMES,
    TEXT_PAIRS,
    normalize_name,
)
from compressor.data.table import FRACTION_PATTERN, Table, format_names
from exporters.errors import InputError

SINGLE_TEXT_TASKS = ("embedding", "language-model")
"""Tasks whose models take one text and no labels."""


def assign_column_roles(
    table: Table, metadata: ModelMetadata, options: DataSettings, allows_unused: bool = False
) -> FieldRoles:
    """Assign a role to every column of `table`, or raise `InputError` naming the deciding option.

    A column is ignored only if the options exclude it, if it is a row id, or if it holds labels
    that the task does not use. `metadata.columns` has the inputs chosen for an earlier split.
    With `allows_unused`, columns without a role are ignored too.
    """
    is_text = bool(metadata.token_inputs)
    label = normalize_name(options.label_column or "")
    inputs = [normalize_name(name) for name in options.column]
    excluded = [normalize_name(name) for name in options.ignore_column]
    if not inputs and (not is_text or set(metadata.columns) <= set(table.columns)):
        inputs = [name or "unnamed: 0" for name in metadata.columns]
    requested = [*inputs, label, *([] if metadata.columns else excluded)]
    if missing := [name for name in requested if name not in (*table.columns, "", "none")]:
        raise _create_error(table, f"there is no {format_names(missing)}")

    remaining = [name for name in table.columns if name not in (*inputs, *excluded, label)]
    is_single_text = metadata.task in SINGLE_TEXT_TASKS
    needs_labels = not (label or is_single_text) and set(LABEL_NAMES).isdisjoint(remaining)
    row_ids = [
        name
        for name in remaining
        if _is_row_id(table, name, is_text, bool(inputs), needs_labels, allows_unused)
    ]
    remaining = [name for name in remaining if name not in row_ids]
    is_label_named = label not in ("", "none")
    labels = [label] if is_label_named else [name for name in remaining if name in LABEL_NAMES]
    remaining = [name for name in remaining if name not in labels]
    if not inputs:
        inputs = _select_text_columns(table, remaining) if is_text else remaining
        if not (is_text or allows_unused):
            _validate_features(table, inputs, label, has_labels=bool(labels), row_ids=row_ids)
    remaining = [name for name in remaining if name not in inputs]

    if is_text and len(inputs) > (1 if is_single_text and not allows_unused else 2):
        limit = f"the {metadata.task} task takes one text" if is_single_text else "a pair is two"
        raise _create_error(
            table, f"{format_names(inputs)} are texts, but {limit}; select with --column"
        )
    uses_labels = label != "none" and not is_single_text
    if not labels and len(remaining) == 1 and not _is_prose(table, remaining[0]):
        is_ambiguous = _has_id_like_name(remaining[0]) or (options.column and not is_text)
        if label == "none" or (uses_labels and (allows_unused or not is_ambiguous)):
            labels, remaining = remaining, []
    if uses_labels and (len(labels) > 1 or (remaining and not labels and options.column)):
        raise _create_error(
            table,
            f"{format_names(labels or remaining)} may hold the labels; "
            "give --label-column NAME or --label-column none",
        )
    if remaining and not (options.column or allows_unused):
        raise _create_error(
            table,
            f"{format_names(remaining)} would be unused; exclude a column with --ignore-column, "
            "or name the inputs with --column and the labels with --label-column",
        )
    label_name = labels[0] if labels and uses_labels else None
    used = {*inputs, label_name}
    return FieldRoles(tuple(inputs), label_name, tuple(n for n in table.columns if n not in used))


def _has_id_like_name(name: str) -> bool:
    return bool(ROW_ID_NAME.fullmatch(name) or POSSIBLE_ROW_ID_NAME.fullmatch(name))


def _is_row_id(
    table: Table,
    name: str,
    is_text: bool,
    are_inputs_known: bool,
    needs_labels: bool,
    allows_unused: bool,
) -> bool:
    """A row id has a conventional name and distinct values that are not fractions.

    `are_inputs_known` means that the inputs are already known, so the column cannot be a feature.
    `needs_labels` means that no label column is known, so a column of repeated ids may be it.
    """
    if not _has_id_like_name(name):
        return False
    is_id_name = bool(ROW_ID_NAME.fullmatch(name))
    if allows_unused or (is_id_name and are_inputs_known):
        return True
    if name in table.nested_rows or table.match_cells(name, FRACTION_PATTERN).any():
        return False
    is_distinct = table.count_distinct(name) == len(table)
    if is_text or are_inputs_known:
        may_repeat = is_id_name and not needs_labels
        return (is_distinct or may_repeat) and not _is_prose(table, name)
    may_be_feature = ROW_NUMBER_NAME.fullmatch(name) and not _contains_row_numbers(table, name)
    if is_distinct != is_id_name or may_be_feature:
        raise _create_error(
            table,
            f"{format_names([name])} may be a row id or a feature; "
            "exclude it with --ignore-column, or list the inputs with --column",
        )
    return is_distinct


def _contains_row_numbers(table: Table, name: str) -> bool:
    """Whether the column counts the rows from 0 or from 1."""
    if not table.match_cells(name, r"^[0-9]+(\.0*)?$").all():
        return False
    values = table.get_strings(name).cast("float64").to_numpy()
    return bool(values[0] <= 1 and (np.diff(values) == 1).all())


def _select_text_columns(table: Table, candidates: list[str]) -> list[str]:
    """Two texts are a pair only if they have conventional names: they may be a title and a body."""
    for pair in TEXT_PAIRS:
        if set(pair) <= set(candidates):
            return list(pair)
    texts = [name for name in candidates if name in TEXT_NAMES]
    if len(candidates) > 1:
        candidates = texts or [name for name in candidates if _is_prose(table, name)]
    if len(candidates) != 1:
        raise _create_error(table, "name the text with --column, or a pair with two")
    return candidates


def _validate_features(
    table: Table, features: list[str], label_option: str, has_labels: bool, row_ids: list[str]
) -> None:
    """Raise `InputError` if labels under an unconventional name may be among `features`.

    Labels fed as an input usually make the model fail on the width. That does not protect a model
    that takes any width, or a table that also loses a column as a row id.
    """
    if not features:
        raise _create_error(table, "none of them is an input; name the inputs with --column")
    if has_labels or label_option or len(features) == 1:
        return
    label_candidates = [
        name for name in (features[-1], features[0]) if _is_categorical(table, name)
    ]
    if label_candidates := label_candidates or features[-1:] * bool(row_ids):
        raise _create_error(
            table,
            f"{format_names(label_candidates[:1])} may hold labels or a feature; "
            "give --label-column NAME or --label-column none",
        )


def _is_categorical(table: Table, name: str) -> bool:
    """Whether the column holds only integers and words, with repetitions."""
    is_fraction = table.match_cells(name, FRACTION_PATTERN)
    return not is_fraction.any() and table.count_distinct(name) < len(table)


def _is_prose(table: Table, name: str) -> bool:
    """Whether most cells have several words, and are too varied to be class names."""
    if name in table.nested_rows:
        return False
    has_spaces = np.mean(table.match_cells(name, " ")) > 0.5
    return bool(has_spaces) and table.count_distinct(name) > len(table) / 4


def _create_error(table: Table, cause: str) -> InputError:
    return InputError(f"{table.file_name} has the columns {format_names(table.columns)}: {cause}")

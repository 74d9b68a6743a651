"""Turn the columns of a table into a dataset of numbers or texts."""

from dataclasses import dataclass

import numpy as np
import pyarrow.compute as pc
from torch import Tensor

from compressor.core.metadata import ModelMetadata
from compressor.data.arrays import ArrayDataset
from compressor.data.fields import FieldRoles
from compressor.data.labels import CLASS_INDEX, ClassNameError, encode_class_labels
from compressor.data.table import NUMBER_PATTERN, Table, quote_value
from compressor.data.tokenization import TextEncoder, load_text_encoder

MAX_EXACT_FLOAT32_INTEGER = 2**24


@dataclass(frozen=True)
class TextDataset:
    """One text column, or two for pairs. Examples are tokenized on access, without padding."""

    columns: list[list[str]]
    labels: Tensor | None
    encode: TextEncoder

    def __len__(self) -> int:
        return len(self.columns[0])

    def __getitem__(self, row: int) -> dict[str, Tensor]:
        example = self.encode(*(column[row] for column in self.columns))
        return example if self.labels is None else example | {"label": self.labels[row]}


def build_table_dataset(
    table: Table, roles: FieldRoles, metadata: ModelMetadata
) -> ArrayDataset | TextDataset:
    """Read the input columns as texts if the model has a tokenizer, and otherwise as numbers."""
    labels = None if roles.label is None else _parse_labels(table, roles.label, metadata)
    if not metadata.token_inputs:
        hint = "; text needs an hf: model, or give --label-column or --ignore-column"
        x = table.parse_numbers(list(roles.inputs), hint)
        return ArrayDataset({"x": x} if labels is None else {"x": x, "y": labels})
    is_filled = np.any([table.match_cells(name, r"\S") for name in roles.inputs], axis=0)
    if not is_filled.all():
        raise table.create_cell_error(int(is_filled.argmin()), roles.inputs[0], "the text is empty")
    texts = [table.get_strings(name).to_pylist() for name in roles.inputs]
    return TextDataset(texts, labels, load_text_encoder(metadata, texts))


def _parse_labels(table: Table, name: str, metadata: ModelMetadata) -> Tensor:
    """Return a tensor [rows]: float32 for regression targets, or int64 class indices."""
    cells = table.get_strings(name)
    if (row := pc.index(cells, "").as_py()) >= 0:
        raise table.create_cell_error(row, name, "the label is missing")
    is_number = table.match_cells(name, NUMBER_PATTERN)
    if metadata.task == "regression":
        return table.parse_numbers([name])[:, 0]
    if is_number.all() and not table.match_cells(name, f"^{CLASS_INDEX.pattern}$").all():
        values = table.parse_numbers([name])[:, 0]
        # numpy.savetxt writes the class index 1 as 1.000000000000000000e+00.
        is_index = (values == values.round()) & (values.abs() <= MAX_EXACT_FLOAT32_INTEGER)
        return values.long() if is_index.all() else values
    if is_number.any() and not is_number.all() and not metadata.labels:
        row = int(is_number.argmin())
        cause = f"{quote_value(cells[row].as_py())} is not a number, unlike other labels"
        raise table.create_cell_error(row, name, cause)
    spellings = pc.unique(cells)
    try:
        codes = pc.index_in(cells, spellings).to_numpy()
        return encode_class_labels(spellings.to_pylist(), codes, metadata)
    except ClassNameError as error:
        row = pc.index(cells, error.class_name).as_py()
        raise table.create_cell_error(row, name, str(error)) from None

"""A table in memory: named Arrow columns, with the source line of each row."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

from exporters.errors import InputError

NUMBER_PATTERN = r"^[-+]?([0-9]+[.,]?[0-9]*|[.,][0-9]+)([eE][-+]?[0-9]+)?$"
INTEGER_PATTERN = r"^[-+]?[0-9]+$"
FRACTION_PATTERN = r"^[-+]?[0-9]*[.,][0-9]*[1-9][0-9]*([eE][-+]?0+)?$|^[-+0-9.,]+[eE]-0*[1-9]"
THOUSANDS_PATTERN = r"^[-+]?[1-9][0-9]{0,2},[0-9]{3}$"
MAX_LISTED_NAMES = 8
MAX_QUOTED_CHARACTERS = 40


def quote_value(value: str) -> str:
    """Quote user text for a message: truncated, with control characters escaped."""
    return repr(value[:MAX_QUOTED_CHARACTERS]) + "..." * (len(value) > MAX_QUOTED_CHARACTERS)


def format_names(names: Iterable[str]) -> str:
    """Quote `names` for a message, eliding the middle of a long list."""
    quoted = [quote_value(name) for name in names]
    if len(quoted) > MAX_LISTED_NAMES:
        quoted[MAX_LISTED_NAMES - 3 : -2] = [f"... {len(quoted) - MAX_LISTED_NAMES + 1} more"]
    return ", ".join(quoted)


@dataclass(frozen=True)
class Table:
    """Columns of text formats hold stripped strings; Parquet columns keep their types.

    `columns` is keyed by normalized name. `line_numbers` has the source line of each row, or is
    None for a binary format. `nested_rows` has the first row at which a column holds a list,
    an object or binary data.
    """

    file_name: str
    columns: dict[str, pa.ChunkedArray]
    line_numbers: Sequence[int] | None = None
    nested_rows: dict[str, int] = field(default_factory=dict)

    def __len__(self) -> int:
        return max(map(len, self.columns.values()), default=0)

    def create_cell_error(self, row: int, name: str, cause: str) -> InputError:
        location = f"line {self.line_numbers[row]}" if self.line_numbers else f"row {row + 1}"
        return InputError(f"{self.file_name}, {location}, column {quote_value(name)}: {cause}")

    def get_strings(self, name: str) -> pa.ChunkedArray:
        """Return a column as strings, with an empty string for a missing value."""
        if name in self.nested_rows:
            raise self.create_cell_error(
                self.nested_rows[name],
                name,
                "expected one text or number, not a list, an object or binary data; "
                "exclude it with --ignore-column, or read it with a Dataset (file.py:factory)",
            )
        column = self.columns[name]
        if column.type == pa.string() and not column.null_count and self.line_numbers:
            return column
        return pc.utf8_trim_whitespace(column.cast(pa.string())).fill_null("")

    def match_cells(self, name: str, pattern: str) -> np.ndarray:
        """Return a boolean array [rows]: whether each cell matches the regular expression."""
        return pc.match_substring_regex(self.get_strings(name), pattern).to_numpy()

    def count_distinct(self, name: str) -> int:
        return pc.count_distinct(self.get_strings(name)).as_py()

    def parse_numbers(self, names: list[str], hint: str = "") -> Tensor:
        """Return the columns `names` as a float32 tensor [rows, len(names)].

        `hint` is appended to the error message for a column that holds no numbers at all.
        """
        values = np.empty((len(self), len(names)), np.float32)
        comma_columns = []
        for index, name in enumerate(names):
            column = self.columns[name]
            if not (pa.types.is_primitive(column.type) and not pa.types.is_temporal(column.type)):
                column = self.get_strings(name)
            try:
                column = column.cast(pa.float64(), safe=False)
            except pa.ArrowInvalid:
                is_number = self.match_cells(name, NUMBER_PATTERN)
                self._require_cells(
                    name, is_number, "is not a number" + hint * (not is_number.any())
                )
                column = pc.replace_substring(column, ",", ".").cast(pa.float64())
                comma_columns.append(name)
            with np.errstate(over="ignore"):
                values[:, index] = column.to_numpy()
            self._require_cells(name, np.isfinite(values[:, index]), "is not a finite float32")
        if comma_columns:
            self._require_decimal_commas(comma_columns, names)
        return torch.from_numpy(values)

    def _require_cells(self, name: str, is_valid: np.ndarray, cause: str) -> None:
        if not is_valid.all():
            row = int(is_valid.argmin())
            cell = self.get_strings(name)[row].as_py()
            raise self.create_cell_error(
                row, name, f"{quote_value(cell)} {cause}" if cell else "the value is missing"
            )

    def _require_decimal_commas(self, comma_columns: list[str], names: list[str]) -> None:
        """A comma is decimal if no cell has a point and some comma cannot separate thousands."""
        has_point = any(self.match_cells(name, r"\.").any() for name in names)
        if has_point or not any(
            (self.match_cells(name, ",") & ~self.match_cells(name, THOUSANDS_PATTERN)).any()
            for name in comma_columns
        ):
            self._require_cells(
                comma_columns[0],
                ~self.match_cells(comma_columns[0], ","),
                "has a comma that may mark decimals or thousands; use decimal points only",
            )

"""Read CSV and TSV files: detect the delimiter, the quoting and the header row.

The `csv` module splits the rows, because unlike Arrow's parser it reports line numbers and
unclosed quotes. Cells move to Arrow arrays in small chunks, which bounds the memory use.
"""

import csv
import itertools
import re
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from compressor.data.names import LABEL_NAMES, TEXT_NAMES, TEXT_PAIRS, normalize_name
from compressor.data.table import INTEGER_PATTERN, NUMBER_PATTERN, Table, format_names, quote_value
from exporters.errors import InputError

DELIMITED_SUFFIXES = (".csv", ".tsv")
DELIMITERS = "\t;,|"
SAMPLED_CHARACTER_COUNT = 50_000
MIN_SAMPLED_LINE_COUNT = 8
CELLS_PER_CHUNK = 8192
ROWS_PER_BLOCK = 2048
UNDECODABLE_BYTE = re.compile("[\udc80-\udcff\0]")
HEADER_HINT = "add --no-header if that row is data (columns are then 0, 1, ...), or else --header"


class Row(NamedTuple):
    line_number: int
    cells: list[str]


def iterate_lines(path: Path) -> Iterator[str]:
    """Yield the lines of a UTF-8 file; raise `InputError` at the first line that is not UTF-8."""
    with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
        for line_number, line in enumerate(file, 1):
            if match := UNDECODABLE_BYTE.search(line):
                raise InputError(
                    f"{path.name}, line {line_number}, character {match.start() + 1}: "
                    "a NUL or a byte that is not UTF-8; save the file as UTF-8"
                )
            yield line


def read_delimited(path: Path, has_header: bool | None, known_names: set[str]) -> Table:
    """Read a CSV or TSV file.

    If `has_header` is None, the first row must be recognizable as a header, for example by one
    of `known_names`. If it is False, the columns are named by their zero-based indices.
    """
    csv.field_size_limit(2**31 - 1)
    sample = _sample_lines(path)
    dialect: dict[str, Any] = {"delimiter": _detect_delimiter(sample, path.suffix.lower())}
    if dialect["delimiter"] == "\t" and not _has_quoted_cells(path):
        dialect["quoting"] = csv.QUOTE_NONE
    if not (sampled_rows := list(_iterate_rows(sample, **dialect))):
        return Table(path.name, {})
    start = 0 if has_header is False else _count_title_rows(sampled_rows)
    rows: Iterator[Row]
    try:
        rows = itertools.islice(
            _iterate_rows(iterate_lines(path), strict=True, **dialect), start, None
        )
        first_row = next(rows)
        if has_header is False:
            rows = itertools.chain([first_row], rows)
        columns, line_numbers = _collect_columns(rows, first_row, path.name)
    except csv.Error as error:
        raise InputError(f"{path.name}, {error}") from None

    location = f"{path.name}, line {first_row.line_number}"
    header = [normalize_name(cell) for cell in first_row.cells]
    names = [str(index) for index in range(len(header))] if has_header is False else header
    table = Table(path.name, {}, line_numbers)
    for index, (name, column) in enumerate(zip(names, columns, strict=True)):
        if header[index] or pc.any(pc.not_equal(column, "")).as_py():
            if name in table.columns:
                raise InputError(
                    f"{location}: two columns are named {quote_value(name)}; "
                    "rename one, or add --no-header if that row is data"
                )
            table.columns[name or f"unnamed: {index}"] = column
    if (
        has_header is None
        and len(table)
        and (reason := _find_non_header_evidence(table, known_names))
    ):
        raise InputError(f"{location}: expected a header row, but {reason}; {HEADER_HINT}")
    return table


def _sample_lines(path: Path) -> list[str]:
    lines, character_count = [], 0
    for line in iterate_lines(path):
        lines.append(line)
        character_count += len(line)
        if character_count > SAMPLED_CHARACTER_COUNT and len(lines) >= MIN_SAMPLED_LINE_COUNT:
            break
    return lines


def _iterate_rows(lines: Iterable[str], **dialect: Any) -> Iterator[Row]:
    """Yield the non-blank rows, each with the number of the line on which it starts."""
    reader = csv.reader(lines, skipinitialspace=True, **dialect)
    line_number = 1
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield Row(line_number, cells)
            line_number = reader.line_num + 1
    except csv.Error as error:
        raise csv.Error(f"line {line_number}: a quote is not closed or not doubled") from error


def _detect_delimiter(lines: list[str], suffix: str) -> str:
    """Return the delimiter that gives the most rows of one width."""
    irregular_row_counts = {}
    for delimiter in DELIMITERS:
        widths = Counter(len(row.cells) for row in _iterate_rows(lines, delimiter=delimiter))
        width, row_count = _find_mode(widths)
        # In a TSV file of one column, commas in the text are not delimiters.
        if width > 1 and (suffix != ".tsv" or row_count > 0.6 * widths.total()):
            irregular_row_counts[delimiter] = widths.total() - row_count
    default = "\t" if suffix == ".tsv" else ","
    return min(irregular_row_counts, key=irregular_row_counts.__getitem__, default=default)


def _find_mode(counts: Counter[int]) -> tuple[int, int]:
    """Return the most frequent value and its count. The larger value wins a tie."""
    return max(counts.items(), key=lambda pair: pair[::-1], default=(0, 0))


def _has_quoted_cells(path: Path) -> bool:
    """Whether quotes in a tab-separated file enclose cells, or are part of the text.

    Spreadsheets quote the cells that need it; corpora such as GLUE never quote. The file is
    parsed both ways and the results are compared.
    """
    if not any('"' in line for line in iterate_lines(path)):
        return False
    quoted_rows = _iterate_rows(iterate_lines(path), delimiter="\t", strict=True)
    literal_rows = _iterate_rows(iterate_lines(path), delimiter="\t", quoting=csv.QUOTE_NONE)
    literal_widths: set[int] = set()
    row_counts_differ = needs_quotes = False
    try:
        for index, (quoted, literal) in enumerate(itertools.zip_longest(quoted_rows, literal_rows)):
            if literal and (literal_widths or len(literal.cells) > 1):
                literal_widths.add(len(literal.cells))
            if not (quoted and literal):
                row_counts_differ = True
                continue
            unquoted_cells = set(quoted.cells) - set(literal.cells)
            needs_quotes |= any(index == 0 or set(cell) & set('",\t') for cell in unquoted_cells)
    except csv.Error:
        return False
    # A stray quote merges whole rows, whereas a line break in a cell leaves ragged literal rows.
    return len(literal_widths) > 1 if row_counts_differ else needs_quotes


def _count_title_rows(rows: list[Row]) -> int:
    """A title fills few cells. So may a header, but only if it starts with an unnamed index."""
    filled_counts = [sum(bool(cell.strip()) for cell in row.cells) for row in rows]
    usual_count, _ = _find_mode(Counter(filled_counts))
    return next(
        index
        for index, row in enumerate(rows)
        if filled_counts[index] > usual_count / 2 or not row.cells[0].strip()
    )


def _collect_columns(
    rows: Iterator[Row], first_row: Row, file_name: str
) -> tuple[list[pa.ChunkedArray], array[int]]:
    """Transpose `rows` into one column for each cell of `first_row`; also return line numbers."""
    width = len(first_row.cells)
    min_width = max(index for index, cell in enumerate(first_row.cells, 1) if cell.strip())
    line_numbers = array("I")

    def iterate_cells() -> Iterator[list[str]]:
        for line_number, cells in rows:
            if len(cells) < min_width or any(map(str.strip, cells[width:])):
                raise InputError(
                    f"{file_name}, line {line_number}: the row has {len(cells)} cell(s), "
                    f"but line {first_row.line_number} has {min_width}"
                )
            line_numbers.append(line_number)
            yield cells[:width] + [""] * (width - len(cells))

    rows_per_chunk = max(CELLS_PER_CHUNK // width, 1)
    row_major_chunks = (
        pc.utf8_trim_whitespace(pa.array(itertools.chain(*batch), pa.string()))
        for batch in itertools.batched(iterate_cells(), rows_per_chunk)
    )
    # Chunks are merged before they are transposed: a wide table would otherwise need an array,
    # with its fixed overhead, for every few cells.
    columns: list[list[pa.Array]] = [[] for _ in range(width)]
    chunk_groups = itertools.batched(row_major_chunks, max(ROWS_PER_BLOCK // rows_per_chunk, 1))
    for block in map(pa.concat_arrays, chunk_groups):
        for index, column in enumerate(columns):
            column.append(block[index::width])
    return [pa.chunked_array(column, pa.string()) for column in columns], line_numbers


def _find_non_header_evidence(table: Table, known_names: set[str]) -> str | None:
    """Return the evidence that the column names came from a data row, or None."""
    numeric_names = [name for name in table.columns if re.match(NUMBER_PATTERN, name)]
    if numeric_names:
        # pandas names columns 0, 1, 2, ...; in a narrow table of integers that may also be data.
        is_range = numeric_names == [str(index) for index in range(max(len(numeric_names), 2))]
        if is_range and (
            len(numeric_names) > 4
            or not all(table.match_cells(name, INTEGER_PATTERN).all() for name in numeric_names)
        ):
            return None
        return f"{quote_value(numeric_names[0])} is a number"

    for name, column in table.columns.items():
        # A label repeats down its column, but a text may equal the column's name by chance.
        values = column[:ROWS_PER_BLOCK].to_pylist()
        distinct_values = set(values)
        if len(distinct_values) <= len(values) / 2 and name in map(normalize_name, distinct_values):
            return f"{quote_value(name)} is also a value in its column"

    known_names = known_names.union(LABEL_NAMES, TEXT_NAMES, *TEXT_PAIRS)
    if known_names.isdisjoint(table.columns) and not any(
        table.match_cells(name, NUMBER_PATTERN).mean() > 0.5 for name in table.columns
    ):
        return f"{format_names(table.columns)} may be data"
    return None

"""Read a CSV, TSV, JSON Lines, Parquet or plain text file as a `Table`."""

import itertools
import json
import re
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from compressor.core.memory_limits import require_memory
from compressor.data.delimited import DELIMITED_SUFFIXES, iterate_lines, read_delimited
from compressor.data.names import normalize_name
from compressor.data.table import Table, quote_value
from exporters.errors import InputError, wrap_input_errors

TABLE_SUFFIXES = (*DELIMITED_SUFFIXES, ".jsonl", ".ndjson", ".parquet", ".txt")
MEMORY_PER_FILE_BYTE = 10
MEMORY_PER_PARQUET_VALUE = 16
"""Dictionary and run-length encoding hide the decoded size from the row groups' byte counts."""
MEMORY_PER_ROW = 64
"""For the labels, the row indices and the duplicate check, which dominate in a narrow table."""
RECORDS_PER_CHUNK = 256
SAMPLED_LINE_COUNT = 500
STRUCTURED_LINE_PATTERNS = {
    "CoNLL tokens and tags": r"\S+( \S+)* (O|[BIESLU]-[\w-]+)( \S+)*",
    "tab-separated columns": r".*\t.*",
    "delimited columns": r"-?\d+[,;|].*|.*[,;|] ?-?\d+(\.\d+)?",
    "JSON objects": r"\{.*\}",
    "fastText labels": r"__label__.*",
}


def read_table(
    path: Path,
    has_header: bool | None = None,
    known_names: Iterable[str] = (),
    is_prose: bool = False,
) -> Table:
    """Read `path` in the format that its suffix names.

    `has_header` and `known_names` are as for `read_delimited`. Unless `is_prose` is set, a .txt
    file that looks like annotations or a table is rejected.
    """
    suffix = path.suffix.lower()
    with wrap_input_errors(f"{path.name} cannot be read as a {suffix} file"):
        if suffix == ".parquet":
            table = _read_parquet(path)
        else:
            require_memory(path, MEMORY_PER_FILE_BYTE * path.stat().st_size)
            if suffix in DELIMITED_SUFFIXES:
                table = read_delimited(path, has_header, set(known_names))
            elif suffix == ".txt":
                table = _read_plain_text(path, is_prose)
            else:
                table = _read_json_lines(path)
    if not len(table):
        raise InputError(f"{path.name} has no data rows")
    require_memory(path, MEMORY_PER_ROW * len(table))
    return table


def _normalize_keys(keys: Iterable[str], location: str) -> list[str]:
    names = [normalize_name(key) for key in keys]
    if len(set(names)) < len(names):
        [(name, _)] = Counter(names).most_common(1)
        raise InputError(f"{location}: two columns are named {quote_value(name)}")
    return names


def _read_parquet(path: Path) -> Table:
    with pq.ParquetFile(path) as file:
        metadata = file.metadata
        byte_count = sum(
            metadata.row_group(index).total_byte_size for index in range(metadata.num_row_groups)
        )
        bytes_per_row = MEMORY_PER_ROW + MEMORY_PER_PARQUET_VALUE * metadata.num_columns
        require_memory(
            path, max(MEMORY_PER_FILE_BYTE * byte_count, bytes_per_row * metadata.num_rows)
        )
        source = file.read(use_threads=False)
    columns = dict(
        zip(_normalize_keys(source.column_names, path.name), source.columns, strict=True)
    )
    nested_rows = {
        name: 0
        for name, column in columns.items()
        if pa.types.is_nested(column.type) or column.type in (pa.binary(), pa.large_binary())
    }
    return Table(path.name, columns, nested_rows=nested_rows)


def _read_json_lines(path: Path) -> Table:
    chunks: dict[str, list[pa.Array]] = {}
    nested_rows: dict[str, int] = {}
    line_numbers = array("I")
    for batch in itertools.batched(_iterate_json_objects(path), RECORDS_PER_CHUNK):
        first_row = len(line_numbers)
        line_numbers.extend(line_number for line_number, _ in batch)
        for name in dict.fromkeys(itertools.chain(chunks, *(record for _, record in batch))):
            if name not in chunks:
                chunks[name] = [pa.nulls(first_row, pa.string())]
            cells = [record.get(name) for _, record in batch]
            for offset, cell in enumerate(cells):
                if isinstance(cell, list | tuple):
                    nested_rows.setdefault(name, first_row + offset)
            strings = ["" if cell is None else str(cell).strip() for cell in cells]
            try:
                chunks[name].append(pa.array(strings, pa.string()))
            except UnicodeEncodeError as error:
                row = first_row + strings.index(error.object)
                table = Table(path.name, {}, line_numbers)
                raise table.create_cell_error(row, name, "unpaired surrogate escape") from None
    columns = {name: pa.chunked_array(parts) for name, parts in chunks.items()}
    return Table(path.name, columns, line_numbers, nested_rows)


def _iterate_json_objects(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield each line's number and object. A nested object is a tuple of key-value pairs."""
    for line_number, line in enumerate(iterate_lines(path), 1):
        if not line.strip():
            continue
        location = f"{path.name}, line {line_number}"
        try:
            pairs = json.loads(line, object_pairs_hook=tuple)
        except json.JSONDecodeError as error:
            raise InputError(
                f"{location}, character {error.pos + 1}: invalid JSON ({error.msg})"
            ) from None
        if not isinstance(pairs, tuple):
            raise InputError(f"{location}: expected one JSON object per line")
        names = _normalize_keys((key for key, _ in pairs), location)
        yield line_number, {name: value for name, (_, value) in zip(names, pairs, strict=True)}


def _read_plain_text(path: Path, is_prose: bool) -> Table:
    """Read each non-blank line as a row of the column `text`."""
    lines = [line.strip() for line in iterate_lines(path)]
    if not is_prose and (structure := _detect_structure(lines[:SAMPLED_LINE_COUNT])):
        line_number, line = next(pair for pair in enumerate(lines, 1) if pair[1])
        raise InputError(
            f"{path.name}, line {line_number}: {quote_value(line)} and the following lines look "
            f"like {structure}, but a .txt file is read as one text per line. Use a .csv, .tsv or "
            ".jsonl file or a Dataset (file.py:factory); --column text reads the lines as they are"
        )
    line_numbers = array("I", (number for number, line in enumerate(lines, 1) if line))
    texts = pa.chunked_array([list(filter(None, lines))], pa.string())
    return Table(path.name, {"text": texts}, line_numbers)


def _detect_structure(lines: list[str]) -> str | None:
    """Name the annotation or table format of `lines`, or return None for prose."""
    data_lines = [line for line in lines if line and not line.startswith("# ")]
    for structure, pattern in STRUCTURED_LINE_PATTERNS.items():
        match_count = sum(bool(re.fullmatch(pattern, line[:2000])) for line in data_lines)
        if match_count > 0.7 * len(data_lines):
            return structure
    # Tags of any scheme: blocks of lines that all have the same few fields.
    field_counts = {len(line.split()) for line in data_lines}
    block_count = sum(is_data for is_data, _ in itertools.groupby(lines, bool))
    has_blocks = 2 <= block_count <= len(data_lines) / 2
    if has_blocks and len(field_counts) == 1 and 2 <= max(field_counts) <= 10:
        return "CoNLL tokens and tags"
    return None

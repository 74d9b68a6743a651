"""A CSV or TSV file gives the same examples however it was saved, or a precise error."""

import csv
import tracemalloc

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from compressor import InputError
from compressor.core.metadata import ModelMetadata
from compressor.data.table_formats import read_table
from tests.support.data_files import create_reader, read_numbers, write_file

CLEAN = "width,height,label\n+1.5,2.,cat\n-.25,3.125,dog\n4,5e2,cat\n"
EXPECTED = [[1.5, 2], [-0.25, 3.125], [4, 500]], [0, 1, 0]
PROXY_POOLS = []
"""A memory pool must outlive its buffers, which a failed test's traceback keeps."""
VARIANTS = {
    "clean": CLEAN,
    "semicolons and decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "tabs": CLEAN.replace(",", "\t"),
    "byte-order mark and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "letter case": CLEAN.upper(),
    "empty rows": "\n" + CLEAN.replace("\n", "\n,,\n\n"),
    "title": "Pets of 2026\n\n" + CLEAN,
    "padded title": "Pets,,\n" + CLEAN,
    "spaces": CLEAN.replace(",", " , "),
    "trailing delimiter": CLEAN.replace("\n", ",\n"),
    "index": "".join(f"{i or ''},{line}\n" for i, line in enumerate(CLEAN.splitlines())),
    "float ids": "".join(f"{i / 1 or 'id'},{line}\n" for i, line in enumerate(CLEAN.splitlines())),
    "pandas column numbers": CLEAN.replace("width,height", "0,1"),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_variants_give_equal_examples(variant, tmp_path):
    assert read_numbers(write_file(tmp_path, VARIANTS[variant], "t.CSV")) == EXPECTED


@pytest.mark.parametrize(
    ("last_line", "message"),
    [
        (b"1,2", "t.csv, line 5: the row has 2 cell.*line 1 has 3"),
        (b"1,,cat", "t.csv, line 5, column 'height': the value is missing"),
        (b"1,\x1b[2J,cat", r"line 5, column 'height': '\\x1b\[2J' is not a number"),
        (b"1,nan,cat", "line 5, column 'height': 'nan' is not a finite"),
        (b"1,1e39,cat", "line 5, column 'height': '1e39' is not a finite"),
        (b"1,2,", "line 5, column 'label': the label is missing"),
        (b"1,2,cow", "line 5, column 'label': the model has no class 'cow'"),
        (b'"1,234",2,cat', "line 5, column 'width': .* decimals or thousands"),
        (b'1,2,"cat\n1,2,dog', "t.csv, line 5: a quote is not closed"),
        (b"1,2,caf\xe9", "t.csv, line 5, character 8: .* not UTF-8"),
    ],
)
def test_invalid_row_is_located(last_line, message, tmp_path):
    with pytest.raises(InputError, match=message):
        read_numbers(
            write_file(tmp_path, CLEAN.encode() + last_line), ModelMetadata(labels=["dog", "cat"])
        )


@pytest.mark.parametrize("text", ["", "\n\n", "a,b\n", ",,\n"])
def test_file_without_data_rows_is_rejected(text, tmp_path):
    with pytest.raises(InputError, match="no data rows"):
        read_numbers(write_file(tmp_path, text))


@pytest.mark.parametrize(
    "text",
    [
        "1.5,2,cat\n3,4,dog\n",
        "1.5e-01,2.5e+00\n3.5e-01,4.5e+00\n",
        "0,1,7\n3,4,1\n",
        "0,1\n1,1\n",
        "awful\na fine film\nnot for me\n",
        "A man runs.,A man moves.\nIt rains.,It is dry.\n",
        "a fine film,positive\nnot for me,negative\n",
    ],
)
def test_first_data_row_is_not_read_as_header(text, tmp_path):
    path = write_file(tmp_path, text)
    with pytest.raises(InputError, match=r"line 1: expected a header row.*--no-header"):
        read_table(path)
    assert len(read_table(path, has_header=False)) == text.count("\n")
    assert len(read_table(path, has_header=True)) == text.count("\n") - 1


def test_columns_without_header_are_selected_by_index(tmp_path):
    path = write_file(tmp_path, CLEAN.partition("\n")[2])
    assert read_numbers(path, header=False, label_column="2") == EXPECTED


def test_savetxt_labels_are_class_indices(tmp_path):
    np.savetxt(tmp_path / "t.csv", [[0.5, 12], [1.5, 0]], delimiter=",")
    x, labels = read_numbers(tmp_path / "t.csv", header=False, label_column="1")
    assert (x, labels, type(labels[0])) == ([[0.5], [1.5]], [12, 0], int)


def test_quotes_in_tab_separated_text_are_literal(tmp_path):
    texts = ['" a stray quote', "plain", 'and its " partner', '"wholly quoted"']
    path = write_file(tmp_path, "text\tlabel\n" + "".join(f"{t}\t1\n" for t in texts), "t.tsv")
    assert read_table(path).columns["text"].to_pylist() == texts


@given(
    texts=st.lists(st.text("ab ,;\t\"'é\n", max_size=12).map("w{}w".format), min_size=2),
    delimiter=st.sampled_from(",;\t"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_spreadsheet_output_round_trips(texts, delimiter, quoting, tmp_path_factory):
    path = tmp_path_factory.getbasetemp() / "written.csv"
    with path.open("w", encoding="utf-8", newline="") as file:
        rows = [("text", "label"), *((text, 1) for text in texts)]
        csv.writer(file, delimiter=delimiter, quoting=quoting).writerows(rows)
    columns = {name: column.to_pylist() for name, column in read_table(path).columns.items()}
    assert columns == {"text": texts, "label": ["1"] * len(texts)}


@pytest.mark.parametrize("shape", [(30_000, 9), (400, 785)])
def test_single_digit_table_takes_at_most_ten_times_its_size(shape, tmp_path):
    values = np.random.default_rng(0).integers(10, size=shape)
    header = ",".join([*(f"f{index}" for index in range(shape[1] - 1)), "label"])
    path = tmp_path / "digits.csv"
    np.savetxt(path, values, "%d", ",", header=header, comments="")
    read_numbers(write_file(tmp_path, CLEAN))  # Completes lazy imports.
    default_pool = pa.default_memory_pool()
    pool = pa.proxy_memory_pool(default_pool)
    PROXY_POOLS.append(pool)
    pa.set_memory_pool(pool)
    tracemalloc.start()
    try:
        data = create_reader()(path)
        python_peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
        pa.set_memory_pool(default_pool)
    assert python_peak + pool.max_memory() <= 10 * path.stat().st_size
    np.testing.assert_array_equal(data.dataset.arrays["x"], values[:, :-1])

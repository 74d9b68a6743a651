import json
from types import SimpleNamespace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from compressor import InputError
from compressor.data.table_formats import read_table
from tests.support.data_files import create_reader, create_text_metadata, read_numbers, write_file

RECORDS = [
    {"Width": 1.5, "height": 2, "label": "dog"},
    {"Width": 0.25, "height": 3, "label": "cat"},
]
EXPECTED = [[1.5, 2], [0.25, 3]], [1, 0]


def write_records(directory, records, suffix):
    if suffix == "jsonl":
        return write_file(directory, "\n".join(map(json.dumps, records)), "t.jsonl")
    pq.write_table(pa.Table.from_pylist(records), directory / "t.parquet")
    return directory / "t.parquet"


@pytest.mark.parametrize(("suffix", "location"), [("jsonl", "line 3"), ("parquet", "row 3")])
def test_records_are_read_and_missing_value_is_located(suffix, location, tmp_path):
    assert read_numbers(write_records(tmp_path, RECORDS, suffix)) == EXPECTED
    path = write_records(tmp_path, [*RECORDS, {"Width": 1.0, "label": "cat"}], suffix)
    with pytest.raises(InputError, match=f"{location}, column 'height': the value is missing"):
        read_numbers(path)


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
def test_token_lists_are_not_read_as_text(suffix, tmp_path):
    path = write_records(tmp_path, [{"text": ["EU", "rejects"], "label": 1}], suffix)
    with pytest.raises(InputError, match="1, column 'text': expected one text or number"):
        create_reader(create_text_metadata())(path)


def test_key_that_first_appears_late_keeps_its_row(tmp_path):
    path = write_records(tmp_path, [{"a": 1}] * 600 + [{"a": 1, "b": 2}], "jsonl")
    assert read_table(path).get_strings("b").to_pylist() == [""] * 600 + ["2"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"a": }', "line 2, character 7: invalid JSON"),
        ('[["a", 1]]', "line 2: expected one JSON object"),
        ('{"a": 1, "A": 2}', "line 2: two columns are named 'a'"),
        ('{"a": "\\ud800"}', "line 2, column 'a': unpaired surrogate"),
    ],
)
def test_invalid_json_line_is_located(line, message, tmp_path):
    with pytest.raises(InputError, match=message):
        read_table(write_file(tmp_path, '{"a": 1}\n' + line, "t.jsonl"))


def test_corrupt_parquet_file_is_rejected(tmp_path):
    with pytest.raises(InputError, match="t.parquet cannot be read"):
        read_table(write_file(tmp_path, "a,b\n1,2\n", "t.parquet"))


@pytest.mark.parametrize(
    "text",
    [
        "-DOCSTART- -X- O O\n\nEU NNP I-NP I-ORG\nrejects VBZ I-VP O\n",
        "The DET\ncat NOUN\n\nIt PRON\nsat VERB\n",
        "# text = Hi\n1\tHi\thi\tINTJ\n",
        "a fine film\t1\nnot for me\t0\n",
        "a fine film,1\nnot for me,0\n",
        "__label__good a fine film\n__label__bad not for me\n",
        '{"text": "a fine film"}\n',
    ],
)
def test_annotated_text_file_is_not_read_as_prose(text, tmp_path):
    path = write_file(tmp_path, text, "t.txt")
    with pytest.raises(InputError, match="look like .* --column text"):
        create_reader(create_text_metadata())(path)
    data = create_reader(create_text_metadata(), column=["text"])(path)
    assert len(data) == len(list(filter(None, text.splitlines())))


def test_prose_is_read_as_one_text_per_line(tmp_path):
    path = write_file(tmp_path, " = Title = \n\ngood film\nIn 1999, it won 2\n\nbad\n", "t.txt")
    texts = read_table(path).columns["text"].to_pylist()
    assert texts == ["= Title =", "good film", "In 1999, it won 2", "bad"]


def test_memory_guard_counts_the_decoded_rows_of_a_parquet_file(tmp_path, monkeypatch):
    path = tmp_path / "t.parquet"
    pq.write_table(pa.table({"a": [0.5] * 50_000, "label": [1] * 50_000}), path)
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(total=2 * 60 * 50_000))
    monkeypatch.delattr(pq.ParquetFile, "read")  # the refusal precedes reading
    with pytest.raises(InputError, match="limit is half the memory"):
        read_numbers(path)

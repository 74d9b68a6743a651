"""Every column of a table has a role, or an error names it and the option that assigns one."""

import pyarrow as pa
import pytest

from compressor import InputError
from compressor.core.metadata import ModelMetadata
from compressor.core.settings.data import DataSettings
from compressor.data.column_roles import assign_column_roles
from compressor.data.table import Table
from tests.support.data_files import create_reader, create_text_metadata, read_numbers, write_file

CELLS = {
    "serial": ["7", "8", "9", "10"],
    "count": ["0", "1", "2", "3"],
    "real": ["0.5", "1.5", "2.5", "3.5"],
    "binary": ["0", "1", "1", "0"],
    "prose": ["a fine film", "not for me", "it drags on", "see it twice"],
}


def assign_roles(schema, metadata, allows_unused=False, **options):
    """`schema` lists `name=kind` pairs, where each kind is a key of `CELLS`."""
    pairs = (pair.split("=") for pair in schema.split(","))
    table = Table("t.csv", {name: pa.chunked_array([CELLS[kind]]) for name, kind in pairs})
    roles = assign_column_roles(table, metadata, DataSettings(**options), allows_unused)
    return ",".join(roles.inputs), roles.label, ",".join(roles.ignored)


@pytest.mark.parametrize(
    ("schema", "options", "expected"),
    [
        ("id=serial,a=real,label=binary", {}, ("a", "label", "id")),
        ("body mass index=real,a=real,y=binary", {}, ("body mass index,a", "y", "")),
        ("index=count,a=real,y=binary", {}, ("a", "y", "index")),
        ("unnamed: 0=serial,a=real,y=binary", {}, ("a", "y", "unnamed: 0")),
        ("year=serial,step=count,y=binary", {}, ("year,step", "y", "")),
        ("index=real,a=real,y=binary", {}, ("index,a", "y", "")),
        ("store id=binary,a=real,y=real", {}, ("store id,a", "y", "")),
        ("a=real,b=real", {}, ("a,b", None, "")),
        ("a=real,b=binary", {"label_column": "none"}, ("a,b", None, "")),
        ("a=real,y=binary", {"label_column": "none"}, ("a", None, "y")),
        ("a=real,b=binary", {"label_column": "B"}, ("a", "b", "")),
        ("user id=serial,a=real,y=real", {"ignore_column": "User_ID"}, ("a", "y", "user id")),
    ],
)
def test_numeric_column_roles(schema, options, expected):
    assert assign_roles(schema, ModelMetadata(), **options) == expected


@pytest.mark.parametrize(
    ("schema", "options", "message"),
    [
        ("a=real,outcome=binary", {}, "'outcome' may hold labels.*--label-column"),
        ("outcome=binary,a=real", {}, "'outcome' may hold labels"),
        ("id=serial,a=real,price=real", {}, "'price' may hold labels"),
        ("user id=serial,a=real,y=real", {}, "'user id' may be a row id.*--ignore-column"),
        ("index=serial,a=real,y=real", {}, "'index' may be a row id"),
        ("a=real,unnamed: 1=serial,y=real", {}, "'unnamed: 1' may be a row id"),
        ("index=binary,a=real,y=real", {}, "'index' may be a row id"),
        ("a=real,target=real,label=binary", {}, "'target', 'label' may hold the labels"),
        ("a=real,b=real", {"column": "a"}, "'b' may hold the labels"),
        ("a=real,y=real", {"ignore_column": "b"}, "there is no 'b'"),
    ],
)
def test_ambiguous_numeric_columns_are_rejected(schema, options, message):
    with pytest.raises(InputError, match=message):
        assign_roles(schema, ModelMetadata(), **options)


@pytest.mark.parametrize(
    ("schema", "task", "expected"),
    [
        ("idx=serial,sentence=prose,label=binary", None, ("sentence", "label", "idx")),
        ("text=prose,text pair=prose,label=binary", None, ("text,text pair", "label", "")),
        ("hypothesis=prose,premise=prose,y=binary", None, ("premise,hypothesis", "y", "")),
        ("id=binary,text=prose,y=binary", None, ("text", "y", "id")),
        ("tweet=prose,spam=binary", None, ("tweet", "spam", "")),
        ("sentence=prose,label=binary", "embedding", ("sentence", None, "label")),
    ],
)
def test_text_column_roles(schema, task, expected):
    assert assign_roles(schema, create_text_metadata(task)) == expected


@pytest.mark.parametrize(
    ("schema", "task", "message"),
    [
        ("title=prose,text=prose,label=binary", None, "'title' would be unused.*--ignore-column"),
        ("title=prose,text=prose", None, "'title' would be unused"),
        ("text=prose,weight=real,label=binary", None, "'weight' would be unused"),
        ("text=prose,label id=binary", None, "'label id' would be unused"),
        ("text=prose,id=binary", None, "'id' would be unused.*--label-column"),
        ("en=prose,id=prose", None, "name the text with --column"),
        ("en=prose,de=prose", None, "name the text with --column"),
        ("sentence1=prose,sentence2=prose,score=real", "embedding", "takes one text.*--column"),
    ],
)
def test_ambiguous_text_columns_are_rejected(schema, task, message):
    with pytest.raises(InputError, match=message):
        assign_roles(schema, create_text_metadata(task))


def test_stored_run_keeps_its_columns():
    metadata = ModelMetadata(columns=["a"])
    schema = "body mass index=real,a=real,y=binary"
    assert assign_roles(schema, metadata, allows_unused=True) == ("a", "y", "body mass index")
    with pytest.raises(InputError, match="'body mass index' would be unused"):
        assign_roles(schema, metadata)


def test_later_splits_use_the_training_column_order(tmp_path):
    reader = create_reader()
    reader(write_file(tmp_path, "a,b,y\n1,2,0\n"))
    assert read_numbers(write_file(tmp_path, "y,b,a\n0,2,1\n"), reader.metadata) == ([[1, 2]], [0])


def test_named_columns_keep_the_option_order(tmp_path):
    path = write_file(tmp_path, "a,b,c,d\n1,2,3.5,4\n")
    assert read_numbers(path, column=["B", "a"], label_column="c") == ([[2, 1]], [3.5])

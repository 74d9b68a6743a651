import io
from dataclasses import dataclass

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from compressor.search.rounds import TransformRound
from compressor.storage import codec
from compressor.storage.records import RecordSchema
from exporters.errors import InputError

FLOATS = st.floats(allow_nan=False)
ROUNDS = st.builds(TransformRound, FLOATS, st.text("abc"), st.just({"layers_split": 2}))
VALUES = st.recursive(
    st.none() | FLOATS | st.text("abc") | ROUNDS,
    lambda items: st.lists(items) | st.tuples(items, items) | st.dictionaries(FLOATS, items),
    max_leaves=8,
)


@dataclass
class RenamedRecord:
    renamed_width: int
    height: int


@pytest.fixture
def version_2_schema(monkeypatch):
    keys = {"renamed_width": "width", "height": "height"}
    schema = RecordSchema("box", RenamedRecord, keys, (lambda stored: stored | {"height": 7},))
    monkeypatch.setitem(codec._SCHEMA_BY_NAME, "box", schema)
    monkeypatch.setitem(codec._SCHEMA_BY_TYPE, RenamedRecord, schema)


@given(VALUES)
def test_values_round_trip_without_unpickling(value):
    torch.save(codec.encode(value), buffer := io.BytesIO())
    buffer.seek(0)
    assert codec.decode(torch.load(buffer, weights_only=True)) == value


def test_stored_form_holds_no_python_names(version_2_schema):
    expected = {"<record>": "box", "version": 2, "fields": {"width": 3, "height": 4}}
    assert codec.encode(RenamedRecord(3, 4)) == expected


def test_earlier_version_is_upgraded(version_2_schema):
    assert codec.decode(codec.create_stored_record("box", {"width": 3})) == RenamedRecord(3, 7)


@pytest.mark.parametrize(
    ("name", "version", "fields", "message"),
    [
        ("box", 2, {"width": 3}, "lacks the key 'height'"),
        ("box", 2, {"width": 3, "height": 4, "depth": 5}, "unknown key 'depth'"),
        ("box", 3, {"width": 3, "height": 4}, "upgrade gatecut"),
        ("sphere", 1, {}, "upgrade gatecut"),
    ],
)
def test_unmatched_record_is_an_error(version_2_schema, name, version, fields, message):
    with pytest.raises(InputError, match=message):
        codec.decode(codec.create_stored_record(name, fields, version))

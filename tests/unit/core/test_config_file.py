"""Configuration files are valid TOML for any text, and hold no control characters."""

import os

from hypothesis import example, given
from hypothesis import strategies as st

from compressor.core.config_file import format_config, read_config

TEXT = st.text() | st.binary().map(os.fsdecode)
SCALARS = TEXT | st.booleans() | st.integers(0, 2**62) | st.floats(-1e30, 1e30)


@given(value=SCALARS | st.lists(SCALARS))
@example(value='\x7f\x9b\x1b[2J\n"\\\U0001f600')
@example(value=os.fsdecode(b"100%E9 caf\xe9.npz"))
def test_values_round_trip_as_printable_text(tmp_path_factory, value):
    path, text = tmp_path_factory.getbasetemp() / "job.toml", format_config({"option": value})
    assert text.removesuffix("\n").isprintable()
    path.write_text(text, "utf-8")
    assert read_config(path) == {"option": value}

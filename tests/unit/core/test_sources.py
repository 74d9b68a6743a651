import pytest

from compressor import InputError
from compressor.core.sources import call_factory


@pytest.mark.parametrize("source", ["raise SystemExit(0)", "def build(): raise SystemExit(0)"])
def test_exit_in_user_code_is_an_input_error(source, tmp_path):
    (tmp_path / "script.py").write_text(source)
    with pytest.raises(InputError, match=r"called sys.exit\(0\)"):
        call_factory(f"{tmp_path}/script.py:build")

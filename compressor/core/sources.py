"""Resolve the paths and factory functions that name models and data."""

import importlib
import importlib.util
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from exporters.errors import InputError, wrap_input_errors


def call_factory(spec: str) -> Any:
    """Call the function that `file.py:function` or `package.module:function` names."""
    source, _, name = spec.rpartition(":")
    if not source or not name.isidentifier():
        raise InputError(f"{spec} names no factory: write file.py:function")
    sys.path.append(str(Path.cwd()))  # appended, so that it cannot shadow a library
    with _wrap_user_code_errors(f"{source} cannot be imported"):
        is_file = source.endswith(".py")
        module = (
            _import_file(resolve_existing_file(source))
            if is_file
            else importlib.import_module(source)
        )
    if not hasattr(module, name):
        raise InputError(f"{source} defines no {name}")
    with _wrap_user_code_errors(f"{spec} failed"):
        return getattr(module, name)()


def resolve_existing_file(path: str | Path) -> Path:
    if not Path(path).is_file():
        raise InputError(f"no such file: {path}")
    return Path(path).resolve()


def make_absolute(spec: str, base_directory: Path = Path()) -> str:
    """Resolve the path in `spec` against `base_directory`. Other specs are unchanged."""
    if spec.startswith("hf:"):
        return f"hf:{make_absolute(spec.removeprefix('hf:'), base_directory)}"
    is_path = spec.rpartition(":")[0].endswith(".py") or (base_directory / spec).exists()
    return str((base_directory / spec).absolute()) if is_path else spec


@contextmanager
def _wrap_user_code_errors(context: str) -> Iterator[None]:
    """As `wrap_input_errors`. A `sys.exit(0)` must not end the command as if it had succeeded."""
    try:
        with wrap_input_errors(context):
            yield
    except SystemExit as error:
        raise InputError(
            f"{context}: it called sys.exit({error.code!r}). Move script code, such as argument "
            'parsing, under `if __name__ == "__main__":`'
        ) from error


@cache
def _import_file(path: Path) -> ModuleType:
    sys.path.insert(0, str(path.parent))  # so that it can import sibling modules
    spec = importlib.util.spec_from_file_location(f"_gatecut_{len(sys.modules)}_{path.stem}", path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module

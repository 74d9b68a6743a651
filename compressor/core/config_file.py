"""Read and write flat TOML files of options."""

import json
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

from exporters.errors import wrap_input_errors

SURROGATE = re.compile("[\ud800-\udfff]")
"""Stands for a byte of a file name that is not UTF-8, which a TOML string cannot hold."""


def read_config(path: Path) -> dict[str, Any]:
    """Return the options of the TOML file at `path`, with underscores in their names."""
    with wrap_input_errors(f"{path.name} is not valid TOML"):
        table = tomllib.loads(path.read_text("utf-8-sig"))
    return {key.replace("-", "_"): _decode_value(value) for key, value in table.items()}


def format_config(options: Mapping[str, Any]) -> str:
    """Format strings, numbers, booleans and lists of them, escaping non-printable characters."""
    return "".join(f"{name} = {_format_value(value)}\n" for name, value in options.items())


def _format_value(value: Any) -> str:
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_format_value, value))}]"
    if isinstance(value, str) and SURROGATE.search(value):
        return f'{{ percent_encoded = "{quote(value, errors="surrogateescape")}" }}'
    return "".join(
        character if character.isprintable() else f"\\U{ord(character):08X}"
        for character in json.dumps(value, ensure_ascii=False)
    )


def _decode_value(value: Any) -> Any:
    match value:
        case {"percent_encoded": str(text)}:
            return unquote(text, errors="surrogateescape")
        case list():
            return list(map(_decode_value, value))
    return value

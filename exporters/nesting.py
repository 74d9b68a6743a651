"""Flatten nested arguments into one named tensor each, and rebuild them from the names.

An input name is the path to its tensor: `x.user` for a dict key, `x[0]` for a list index, and
`x{"user.age"}` or `x{7}`, in JSON, for any other dict key.
"""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor

from exporters.errors import InputError

_PATH_STEP = re.compile(r'\.(?P<key>\w+)|\[(?P<index>\d+)\]|\{(?P<json>"(?:\\.|[^"\\])*"|-?\d+)\}')


class _ListItems(dict[int, Any]):
    """The items of a list under construction, by index."""


def flatten_arguments(arguments: Mapping[str, Any]) -> dict[str, Tensor]:
    """Return the tensors in `arguments` by path. `None` is skipped; other leaves are refused."""
    return dict(leaf for name, value in arguments.items() for leaf in _iterate_leaves(name, value))


def unflatten_arguments(inputs: Mapping[str, Tensor]) -> dict[str, Any]:
    """Invert `flatten_arguments`. Every sequence becomes a list, and every mapping a dict."""
    arguments: dict[str, Any] = {}
    for name, tensor in inputs.items():
        container: dict[Any, Any] = arguments
        key = get_parameter_name(name)
        for step in _PATH_STEP.finditer(name, len(key)):
            container = container.setdefault(key, _ListItems() if step["index"] else {})
            key = step["key"] or json.loads(step["index"] or step["json"])
        container[key] = tensor
    return _convert_lists(arguments)


def get_parameter_name(input_name: str) -> str:
    """Return the parameter of `forward` that holds the input: `x` for `x.user` and `x[0]`."""
    step = _PATH_STEP.search(input_name)
    return input_name[: step.start()] if step else input_name


def _iterate_leaves(path: str, value: Any) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor):
        yield path, value
    elif isinstance(value, Mapping):
        for key, item in value.items():
            is_word = isinstance(key, str) and re.fullmatch(r"\w+", key)
            step = f".{key}" if is_word else f"{{{json.dumps(key)}}}"
            yield from _iterate_leaves(path + step, item)
    elif isinstance(value, tuple | list):
        for index, item in enumerate(value):
            yield from _iterate_leaves(f"{path}[{index}]", item)
    elif value is not None:
        raise InputError(f"input {path} has type {type(value).__name__}; expected a tensor")


def _convert_lists(value: Any) -> Any:
    if isinstance(value, _ListItems):
        return [_convert_lists(value.get(index)) for index in range(max(value) + 1)]
    if isinstance(value, dict):
        return {key: _convert_lists(item) for key, item in value.items()}
    return value

"""Read checkpoints without executing their code, and match their keys to a model."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from compressor.core.sources import resolve_existing_file
from exporters.errors import InputError, wrap_input_errors

STATE_DICT_KEYS = ("state_dict", "model_state_dict", "model", "net")
WRAPPER_ATTRIBUTES = ("module", "_orig_mod")
"""Added to keys by `DistributedDataParallel` and `torch.compile`."""
TRAINING_ATTRIBUTE = re.compile(r"[^.]*(criterion|loss|metric|teacher)", re.IGNORECASE)
IGNORED_GLOBALS = (
    "argparse.Namespace",
    "numpy.dtype",
    "numpy.ndarray",
    *(
        f"numpy.{core}.multiarray.{name}"
        for core in ("core", "_core")
        for name in ("scalar", "_reconstruct")
    ),
    *(
        f"{module}.{name}"
        for module in ("pathlib", "pathlib._local")
        for name in ("PosixPath", "WindowsPath")
    ),
)
"""What checkpoints store beside the weights: options, scores and paths. NumPy 1 uses `core`."""

type StateDict = dict[str, Tensor]


class _IgnoredObject:
    """Unpickled in place of each of `IGNORED_GLOBALS`, so that none of them is called."""

    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass


@dataclass(frozen=True)
class Checkpoint:
    """A state dict, whose keys may carry the attribute prefix of a training wrapper."""

    filename: str
    state: StateDict

    def find_tensor(self, name: str) -> Tensor | None:
        """Return the first tensor whose key is `name`, with any prefix."""
        matches = (x for key, x in self.state.items() if f".{key}".endswith(f".{name}"))
        return next(matches, None)

    def drop_modules(self, *names: str) -> "Checkpoint":
        """Return a copy without the tensors of the submodules called `names`."""
        kept = {key: x for key, x in self.state.items() if not set(key.split(".")) & set(names)}
        return replace(self, state=kept)

    def infer_class_count(self, build: Callable[..., nn.Module]) -> int:
        """Return the `num_classes` for which `build` fits, or 0 if there is no classifier."""
        smaller, larger = (build(num_classes=count).state_dict() for count in (2, 3))
        state, _ = self._select_tensors(smaller)
        head_names = [name for name in smaller if smaller[name].shape != larger[name].shape]
        return next((len(state[name]) for name in head_names if name in state), 0)

    def load_into(self, model: nn.Module) -> None:
        """Copy the tensors into `model`, or raise an `InputError` that names a mismatch."""
        expected = model.state_dict()
        state, outside = self._select_tensors(expected)
        known_names = expected.keys() | dict(model.named_buffers())  # some are not persistent
        extra_names = [
            *(
                name
                for name in state
                if name not in known_names and not TRAINING_ATTRIBUTE.match(name)
            ),
            *_find_downstream_layers(outside, expected),
        ]
        problems = [f"it has {name}, which the model lacks" for name in sorted(extra_names)]
        loaded = {expected[name].data_ptr() for name in state.keys() & expected}  # tied: saved once
        for name, tensor in expected.items():
            if name in state and state[name].shape != tensor.shape:
                problems.append(f"{name} is {list(state[name].shape)}, not {list(tensor.shape)}")
            elif tensor.data_ptr() not in loaded and not name.endswith("num_batches_tracked"):
                problems.append(f"it lacks {name}")
        if problems:
            more = f" (and {len(problems) - 1} more)" if len(problems) > 1 else ""
            raise InputError(f"{self.filename} does not fit the model: {problems[0]}{more}")
        model.load_state_dict(state, strict=False)

    def _select_tensors(self, expected: StateDict) -> tuple[StateDict, StateDict]:
        """Split the tensors at the key prefix that matches most of `expected`.

        Returns those under the prefix, with the model's own keys, and the remainder.
        """
        own_names = {_strip_wrappers(name): name for name in expected}
        state = {k if k in expected else _strip_wrappers(k): x for k, x in self.state.items()}
        own_names |= {name: name for name in expected}
        shape_matches: dict[str, list[bool]] = defaultdict(list)
        for key, tensor in state.items():
            for start in (0, *(dot.end() for dot in re.finditer(r"\.", key))):
                if name := own_names.get(key[start:]):
                    shape_matches[key[:start]].append(tensor.shape == expected[name].shape)
        scores = {prefix: (len(x), sum(x), not prefix) for prefix, x in shape_matches.items()}
        best = [prefix for prefix, score in scores.items() if score == max(scores.values())]
        prefix, *others = [p for p in best if not TRAINING_ATTRIBUTE.match(p)] or best or [""]
        if others and scores[prefix][0] > len(expected) / 2:
            raise InputError(
                f"{self.filename} has weights for the model under both {prefix!r} and "
                f"{others[0]!r}; save the state dict of one of them"
            )
        inside = {k.removeprefix(prefix): x for k, x in state.items() if k.startswith(prefix)}
        outside = {key: x for key, x in state.items() if not key.startswith(prefix)}
        return {own_names.get(key, key): x for key, x in inside.items()}, outside


def read_checkpoint(file: str | Path) -> Checkpoint:
    """Read a safetensors file, or a state dict that may be nested under `STATE_DICT_KEYS`."""
    path = resolve_existing_file(file)
    with wrap_input_errors(f"{path.name} is not a safetensors file or state dict, or holds code"):
        if path.suffix.lower() == ".safetensors":
            return Checkpoint(path.name, load_file(path))
        with torch.serialization.safe_globals([(_IgnoredObject, x) for x in IGNORED_GLOBALS]):
            state = torch.load(path, "cpu", weights_only=True)
        while key := next((k for k in STATE_DICT_KEYS if isinstance(state.get(k), Mapping)), None):
            state = state[key]
        tensors = {str(key): x for key, x in state.items() if isinstance(x, Tensor)}
    if not tensors:
        raise InputError(
            f"{path.name} has no tensors at its top level or under {', '.join(STATE_DICT_KEYS)}; "
            f"its keys are {list(state)[:8]}"
        )
    return Checkpoint(path.name, tensors)


def _find_downstream_layers(outside: StateDict, expected: StateDict) -> list[str]:
    """Return the weights in `outside` that fit the model's output, such as a separate head.

    Without them the model would be only the backbone of the one that was trained.
    """
    output_width = next((len(x) for x in reversed(expected.values()) if x.ndim), None)
    return [
        key
        for key, tensor in outside.items()
        if key.endswith("weight")
        and tensor.shape[1:2] == (output_width,)
        and not TRAINING_ATTRIBUTE.match(key)
        and not any(key.endswith(f".{name}") for name in expected if "." in name)  # another copy
    ]


def _strip_wrappers(key: str) -> str:
    return ".".join(part for part in key.split(".") if part not in WRAPPER_ATTRIBUTES)

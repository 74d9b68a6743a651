"""How a model is called: its named inputs, their dynamic axes, and its named outputs."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass, fields, is_dataclass
from typing import Any

import torch
from torch import Tensor, nn

from exporters.errors import InputError
from exporters.nesting import flatten_arguments, get_parameter_name

Inputs = dict[str, Tensor]
"""One tensor of shape `[batch, ...]` for each ONNX input; `exporters.nesting` defines the names."""
Example = Tensor | tuple[Any, ...] | list[Any] | Mapping[str, Any]
"""The arguments of `forward`, by position or by name: tensors, or lists and dicts of tensors."""
DynamicAxes = dict[str, list[int]]
"""For each input, the axes whose size may vary, in ascending order. Axis 0 is the batch."""


class ModelCallError(InputError):
    """The model's own `forward` fails on the example inputs."""


@dataclass(frozen=True)
class ForwardSignature:
    """The parameter names of a model's `forward`, and the number that have no default."""

    names: list[str]
    required_count: int

    @classmethod
    def from_module(cls, model: nn.Module) -> "ForwardSignature":
        """Read the signature of `model`, or of the module to which it forwards `*args`."""
        if names := getattr(model, "captured_inputs", None):  # A captured graph has no signature.
            parameter_names = list(dict.fromkeys(map(get_parameter_name, names)))
            return cls(parameter_names, len(parameter_names))
        parameters = inspect.signature(model.forward).parameters.values()
        named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        if not named and any(p.kind is p.VAR_POSITIONAL for p in parameters):
            children = [child for child in model.children() if list(child.parameters())]
            if len(children) == 1:
                return cls.from_module(children[0])
        return cls([p.name for p in named], sum(p.default is p.empty for p in named))

    def bind(self, example: Example) -> Inputs:
        """Flatten `example` into plain tensors, named and ordered as `forward` declares them.

        Floating-point tensors are cast to float32. A mapping without any parameter name as a key
        is the value of the only required parameter.
        """
        if not isinstance(example, Mapping):
            values = [example] if isinstance(example, Tensor) else example
            names = [*self.names, *map(get_positional_name, range(len(self.names), len(values)))]
            example = dict(zip(names, values, strict=False))
        elif self.required_count == 1 and not {get_parameter_name(str(k)) for k in example} & {
            *self.names
        }:
            example = {self.names[0]: example}
        inputs = flatten_arguments(example)
        positions = {name: index for index, name in enumerate(self.names)}
        order = sorted(inputs, key=lambda n: positions.get(get_parameter_name(n), len(positions)))
        return {name: normalize_input(inputs[name]) for name in order}


def get_positional_name(index: int) -> str:
    """Return the input name of an argument that `forward` receives through `*args`."""
    return f"input_{index}"


def normalize_input(tensor: Tensor) -> Tensor:
    """Return `tensor` without its subclass, and in float32 if it is floating-point."""
    tensor = tensor if type(tensor) is Tensor else tensor.as_subclass(Tensor)
    return tensor.float() if tensor.is_floating_point() else tensor


def extract_output_tensors(output: Any) -> Any:
    """Return the tensors of `output` in plain tuples and dicts, or `None` if it has none."""
    if is_dataclass(output) and not isinstance(output, Mapping):
        output = {field.name: getattr(output, field.name) for field in fields(output)}
    if isinstance(output, Mapping):
        items = {key: extract_output_tensors(value) for key, value in output.items()}
        return {key: value for key, value in items.items() if value is not None} or None
    if isinstance(output, tuple | list):
        values = map(extract_output_tensors, output)
        return tuple(value for value in values if value is not None) or None
    return output if isinstance(output, Tensor | torch.fx.Node) else None


def name_outputs(output: Any, prefix: str = "") -> dict[str, Any]:
    """Flatten nested tuples and dicts, naming each leaf as the ONNX file does."""
    if isinstance(output, Mapping):
        parts = [(f"{prefix}_{key}" if prefix else str(key), v) for key, v in output.items()]
    elif isinstance(output, tuple | list):
        parts = [(f"{prefix or 'output'}_{i}", value) for i, value in enumerate(output)]
    else:
        return {prefix or "output": output}
    return {name: x for key, value in parts for name, x in name_outputs(value, key).items()}

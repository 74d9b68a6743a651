"""A graph from torch.export, with its dynamic axes and size constraints."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.export import Dim, ExportedProgram
from torch.fx import GraphModule, Node

from exporters.constraints import SizeConstraints, find_violation, format_size, get_shapes
from exporters.errors import CheckFailed, InputError
from exporters.parity import require_equal
from exporters.signature import DynamicAxes, Inputs
from exporters.symbolic_shapes import (
    find_dynamic_axes,
    find_specializing_frame,
    get_input_values,
    read_size_constraints,
    select_dynamic_constraints,
)
from exporters.tracing import (
    configure_eager_execution,
    configure_tracing,
    describe_frame,
    describe_model_error,
    use_symbolic_len,
)

aten = torch.ops.aten


class FixedBatchError(InputError):
    """The model computes correctly at some batch sizes only."""


@dataclass(frozen=True)
class Program:
    """An exported graph, and the model that it must equal.

    Attributes:
        exported: The graph. It takes the tensors of `example` by position.
        model: The reference, with the same calling convention.
        example: Inputs that satisfy `size_constraints`.
        dynamic_axes: The axes whose sizes may differ from the example's.
        size_constraints: The conditions on those sizes under which the graph equals the model.
        squeezes_dynamic_axis: Whether the model squeezes a dynamic axis when its size is 1.
            The graph keeps the axis, so that its ranks are constant.
    """

    exported: ExportedProgram
    model: nn.Module
    example: Inputs
    dynamic_axes: DynamicAxes
    size_constraints: SizeConstraints = ()
    squeezes_dynamic_axis: bool = False

    @classmethod
    def from_exported(cls, exported: ExportedProgram, input_names: Sequence[str]) -> "Program":
        """Wrap a program from a .pt2 file for lowering. It has no example and no reference."""
        dynamic_axes = find_dynamic_axes(exported, list(input_names))
        static_sizes = tuple(
            f"{format_size(name, axis)} == {value.shape[axis]}"
            for name, value in zip(input_names, get_input_values(exported), strict=True)
            for axis in range(1, value.ndim)
            if axis not in dynamic_axes[name]
        )
        constraints = (
            read_size_constraints(exported, dynamic_axes, includes_ranges=True) + static_sizes
        )
        return cls(
            exported, nn.Module(), dict.fromkeys(dynamic_axes, torch.empty(0)), {}, constraints
        )

    def compute_reference_outputs(self, inputs: Inputs) -> Any:
        """Return the reference outputs for `inputs`."""
        if self.squeezes_dynamic_axis and any(
            x.shape[axis] == 1 for name, x in inputs.items() for axis in self.dynamic_axes[name]
        ):
            return self.run_graph(inputs)
        return run_eagerly(self.model, inputs)

    def run_graph(self, inputs: Inputs) -> Any:
        """Return the outputs of the exported graph for `inputs`."""
        with configure_tracing():
            module: Any = self.exported.module()
            module.validate_inputs = False  # Its ranges include guards that only choose strides.
            return run_eagerly(module, inputs)

    def is_exact_on(self, inputs: Inputs) -> bool:
        """Whether the graph equals the model on `inputs`. An error of the model propagates."""
        expected = self.compute_reference_outputs(inputs)
        try:
            require_equal(expected, self.run_graph(inputs), "model = graph")
        except (CheckFailed, RuntimeError, IndexError):
            return False
        return True


def trace_model(
    model: nn.Module, example: Inputs, axes: DynamicAxes, constraints: SizeConstraints = ()
) -> Program:
    """Export `model`, which takes the tensors of `example` by position.

    Args:
        model: The model, in eval mode.
        example: The inputs, with a batch size of at least 2.
        axes: The axes to make dynamic. Tracing may specialize any but the batch axis.
        constraints: Size constraints of `model` that are already known.
    """
    exported = _export_model(model, example, axes)
    dynamic_axes = find_dynamic_axes(exported, list(example))
    if not all(0 in dynamic_axes[name] for name in example):
        with suppress(InputError), use_symbolic_len():
            exported = _export_model(model, example, axes)
        dynamic_axes = find_dynamic_axes(exported, list(example))
    for index, name in enumerate(example):
        if 0 not in dynamic_axes[name]:
            frame = find_specializing_frame(exported, index)
            raise FixedBatchError(
                f"the model works at one batch size only: it fixes axis 0 of {name}"
                + (describe_frame(frame) if frame else "")
            )
    constraints = select_dynamic_constraints(
        constraints + read_size_constraints(exported, dynamic_axes), dynamic_axes
    )
    if violated := find_violation(constraints, get_shapes(example, batch_size=1)):
        raise FixedBatchError(f"the model must accept batch size 1, but it requires {violated}")
    return Program(
        exported, model, example, dynamic_axes, constraints, _fix_squeezed_axes(exported)
    )


def remove_stack_traces(exported: ExportedProgram) -> None:
    """Remove the nodes' provenance, which holds local paths and would be saved with the graph."""
    for node in _list_nodes(exported):
        node.meta.pop("stack_trace", None)
        node.meta.pop("from_node", None)


def _list_graph_modules(exported: ExportedProgram) -> list[GraphModule]:
    return [module for module in exported.graph_module.modules() if isinstance(module, GraphModule)]


def _list_nodes(exported: ExportedProgram) -> list[Node]:
    """Return the nodes of the graph and of its subgraphs."""
    return [node for module in _list_graph_modules(exported) for node in module.graph.nodes]


def _export_model(model: nn.Module, example: Inputs, axes: DynamicAxes) -> ExportedProgram:
    shapes = torch.export.ShapesCollection()
    for name, x in example.items():
        shapes[x] = dict.fromkeys(axes[name], Dim.AUTO)
    try:
        with configure_tracing():
            exported = torch.export.export(model, tuple(example.values()), dynamic_shapes=shapes)
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"torch.export cannot capture the model: {describe_model_error(error)}"
        ) from error
    exported.example_inputs = None  # They are the user's data, and would be saved with the graph.
    return exported


def run_eagerly(model: nn.Module, inputs: Inputs) -> Any:
    with configure_eager_execution():
        return model(*(x.clone() for x in inputs.values()))


def _fix_squeezed_axes(exported: ExportedProgram) -> bool:
    """Restrict each `squeeze` to the axes that always have size 1.

    Otherwise it would remove the batch axis at batch size 1, or a channel axis that is pruned to
    one channel. Returns whether any `squeeze` applied to a dynamic axis.
    """
    squeezes_dynamic_axis = False
    for node in _list_nodes(exported):
        packet = getattr(node.target, "overloadpacket", None)
        if packet in (aten.squeeze, aten.squeeze_):
            shape = node.all_input_nodes[0].meta["val"].shape
            dims: Any = (
                node.args[1] if len(node.args) > 1 else node.kwargs.get("dim", range(len(shape)))
            )
            sizes = {d: str(shape[d]) for d in ([dims] if isinstance(dims, int) else dims) if shape}
            squeezes_dynamic_axis |= not all(size.isdigit() for size in sizes.values())
            squeezed = [d for d, size in sizes.items() if size == "1"]
            node.target, node.args, node.kwargs = packet.dims, (node.args[0], squeezed), {}
            if not squeezed:  # ONNX reads an empty list of axes as all axes.
                node.target, node.args = aten.alias.default, node.args[:1]
    for module in _list_graph_modules(exported):
        module.recompile()
    return squeezes_dynamic_axis

"""A captured model: an ordinary nn.Module around an ATen graph."""

import copy
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.fx import Graph, GraphModule, Interpreter, Node

from compressor.graph.generated_code import GeneratedCode
from compressor.graph.nodes import get_argument, get_operator_name, set_argument
from compressor.graph.operators import RECURRENT_OPERATORS, evaluate_node
from exporters.constraints import evaluate_constraint, get_shapes, require_constraints
from exporters.nesting import flatten_arguments
from exporters.program import Program, remove_stack_traces, trace_model
from exporters.resizing import get_batch_size
from exporters.signature import DynamicAxes, ForwardSignature, Inputs, extract_output_tensors
from exporters.wrappers import OTHER_FLOAT_DTYPES, copy_sharing_weights

Override = Callable[[Node, dict[Node, Any]], Any]
"""Computes a node in place of its operator, from the values of its input nodes."""

NodeValues = dict[str, Any]
"""Node names as keys, for which `Network.run` stores the computed values."""

DROPOUT_OPERATORS = ("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout")
DEFAULT_MOMENTUM = 0.1


class Network(nn.Module):
    """A trainable ATen graph. It returns tensors, tuples or plain dicts.

    Args:
        graph: The graph, with one placeholder for each entry of `example`.
        tensors: The values of its `get_attr` nodes, by target.
        example: Valid inputs, of shape `[batch, ...]` with a batch size of at least 2.
        dynamic_axes: The axes whose sizes may differ from the example's.
        size_constraints: The conditions on those sizes under which the graph is correct.
    """

    def __init__(
        self,
        graph: Graph,
        tensors: dict[str, Any],
        example: Inputs,
        dynamic_axes: DynamicAxes,
        size_constraints: Sequence[str] = (),
    ) -> None:
        super().__init__()
        self.body = GraphModule(tensors, graph)
        self.example, self.captured_inputs = example, list(example)
        self.dynamic_axes = dynamic_axes
        self.size_constraints = tuple(size_constraints)
        self.generated_code: GeneratedCode | None = None
        """Set while `run` is called often enough to amortize code generation."""
        self.eval()

    def with_graph(self, graph: Graph, tensors: dict[str, Any]) -> "Network":
        """Return a network of `graph` and `tensors` that accepts the same inputs as this one."""
        return Network(graph, tensors, self.example, self.dynamic_axes, self.size_constraints)

    @property
    def graph(self) -> Graph:
        return self.body.graph

    @property
    def example_batch_size(self) -> int:
        return get_batch_size(self.example)

    def get_tensor(self, node: Node) -> Any:
        """Return the value of a `get_attr` node."""
        return operator.attrgetter(str(node.target))(self.body)

    def get_tensors(self) -> dict[str, Any]:
        """Return the parameters, buffers and subgraphs that the graph reads, by name."""
        return {str(n.target): self.get_tensor(n) for n in self.graph.find_nodes(op="get_attr")}

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        inputs = self.bind(*args, **kwargs)
        self._check_sizes(inputs)
        return extract_output_tensors(self.body(*inputs.values()))

    def bind(self, *args: Any, **kwargs: Any) -> Inputs:
        """Name the arguments, which are the captured model's or one tensor for each flat input."""
        is_flat = all(isinstance(argument, Tensor) for argument in args)
        names = self.captured_inputs if is_flat else ForwardSignature.from_module(self).names
        arguments = dict(zip(names[: len(args)], args, strict=True))
        for name, value in kwargs.items():
            if name in self.captured_inputs or name in ForwardSignature.from_module(self).names:
                arguments[name] = value
        inputs = flatten_arguments(arguments)
        if missing := [name for name in self.captured_inputs if name not in inputs]:
            raise TypeError(f"missing input {missing[0]}; the inputs are {self.captured_inputs}")
        return {name: self._cast_input(inputs[name]) for name in self.captured_inputs}

    def _cast_input(self, x: Tensor) -> Tensor:
        """Accept the inputs of a half or double precision model, which was captured in float32."""
        if x.dtype not in OTHER_FLOAT_DTYPES or torch.is_autocast_enabled(x.device.type):
            return x
        return x.to(next(self.parameters(), x).dtype)

    def _check_sizes(self, inputs: Inputs) -> None:
        """Refuse sizes at which the graph differs from the captured model."""
        if torch.compiler.is_exporting():
            for constraint in self.size_constraints:
                is_satisfied = evaluate_constraint(constraint, get_shapes(inputs))
                torch.ops.aten._assert_scalar(
                    is_satisfied, f"input shapes must satisfy {constraint}"
                )
                torch._check(is_satisfied)
        elif self.size_constraints:
            # Training may use any batch size: each example gets the result of a small batch.
            require_constraints(self.size_constraints, get_shapes(inputs, batch_size=1))

    def run(
        self,
        inputs: Inputs,
        overrides: Mapping[Node, Override],
        recorded_values: NodeValues | None = None,
    ) -> Any:
        """Run the graph with `overrides` in place of their nodes, and fill in `recorded_values`."""
        self._check_sizes(inputs)
        if self.generated_code:
            output = self.generated_code.run(
                list(inputs.values()), overrides, recorded_values or {}
            )
        else:
            output = _OverridingInterpreter(self.body, overrides, recorded_values).run(
                *inputs.values()
            )
        return extract_output_tensors(output)

    def train(self, mode: bool = True, *, dropout: bool = True) -> Self:
        """Set the mode of the batch-norm nodes and, with `dropout`, of the dropout nodes."""
        for node in self.graph.nodes:
            if (
                get_operator_name(node) == "batch_norm"
                and get_argument(node, "running_mean") is not None
            ):
                set_argument(node, "training", mode)
                # In eval mode, torch passes `momentum=None` as 0, which freezes the statistics.
                set_argument(node, "momentum", get_argument(node, "momentum") or DEFAULT_MOMENTUM)
            elif get_operator_name(node) in DROPOUT_OPERATORS or node.target in RECURRENT_OPERATORS:
                set_argument(node, "train", mode and dropout)
        self.body.recompile()
        self.is_dropout_enabled = dropout
        return super().train(mode)

    @contextmanager
    def use_eval_mode(self) -> Iterator[None]:
        """Switch to eval mode, and restore the mode afterwards."""
        was_training, dropout = self.training, self.is_dropout_enabled
        self.eval()
        yield
        self.train(was_training, dropout=dropout)

    @contextmanager
    def use_cpu_eval_mode(self) -> Iterator[None]:
        """Switch to eval mode on the CPU, as analysis and cutting need, and restore both."""
        device = next(iter(self.example.values())).device
        with self.use_eval_mode():
            self.cpu()
            yield
            self.to(device)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Also move the example and the nodes' `device` arguments, which capture makes literal."""
        super()._apply(fn, recurse)
        device = fn(torch.zeros(1)).device
        if device != next(iter(self.example.values())).device:
            self.example = {name: x.to(device) for name, x in self.example.items()}
            for node in self.graph.nodes:
                if get_operator_name(node) and get_argument(node, "device") is not None:
                    set_argument(node, "device", device)
            self.body.recompile()
        return self

    def infer_shapes(self) -> dict[Node, Any]:
        """Run the example; return each node's `torch.Size`, list of sizes, or `None`."""
        return ShapeRecorder(self.body).run_example(self)

    def compute_fingerprint(self) -> str:
        """Return a string that identifies the operators and shapes, but not the weights."""
        shapes = [getattr(x, "shape", ()) for x in (self.example | self.get_tensors()).values()]
        return f"{[get_operator_name(node) for node in self.graph.nodes]}{shapes}"

    def copy(self) -> Self:
        """Return a deep copy."""
        return copy.deepcopy(self)

    def copy_sharing_weights(self) -> Self:
        """Return a copy that shares the weights' memory. Edit its graph, but not its weights."""
        return copy_sharing_weights(self)

    def export_program(self) -> Program:
        """Capture the network again, for model.pt2 and for ONNX."""
        model = self.copy_sharing_weights().eval()
        for weight in model.parameters():
            if weight.ndim > 2:  # `contiguous()` would keep a 1×1 kernel channels-last.
                weight.data = weight.data.clone(memory_format=torch.contiguous_format)
        program = trace_model(model, self.example, self.dynamic_axes, self.size_constraints)
        remove_stack_traces(program.exported)
        return program


class ShapeRecorder(Interpreter):
    """Runs a graph, and records the shape of each node's value in `shapes`."""

    def __init__(self, module: GraphModule) -> None:
        super().__init__(module)
        self.shapes: dict[Node, Any] = {}

    @torch.no_grad()
    def run_example(self, network: Network) -> dict[Node, Any]:
        """Run the example batch of `network`, whose body is this graph, and return `shapes`."""
        assert not network.training, "training mode would update the batch-norm statistics"
        self.run(*(x.clone() for x in network.example.values()))
        return self.shapes

    def run_node(self, n: Node) -> Any:
        value = super().run_node(n)
        self.shapes[n] = _get_shape(value)
        return value


def _get_shape(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return [_get_shape(item) for item in value]
    return value.shape if isinstance(value, Tensor) else None


class _OverridingInterpreter(Interpreter):
    def __init__(
        self,
        body: GraphModule,
        overrides: Mapping[Node, Override],
        recorded_values: NodeValues | None,
    ) -> None:
        super().__init__(body)
        self.overrides, self.recorded_values = overrides, recorded_values
        self.extra_traceback = False

    def run_node(self, n: Node) -> Any:
        if override := self.overrides.get(n):
            value = override(n, {source: self.env[source] for source in n.all_input_nodes})
        elif n.op == "call_function":
            value = evaluate_node(n, self.env)
        else:
            value = super().run_node(n)
        if self.recorded_values and n.name in self.recorded_values:
            self.recorded_values[n.name] = value
        return value

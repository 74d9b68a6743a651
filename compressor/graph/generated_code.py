"""Run a graph with overrides as generated Python code, without the interpreter's cost per node."""

import operator
from collections.abc import Callable, Mapping
from typing import Any

from torch.fx import Graph, GraphModule, Node

from compressor.graph.operators import OPERATOR_WORKAROUNDS

type Overrides = Mapping[Node, Callable[[Node, dict[Node, Any]], Any]]


class GeneratedCode:
    """One function for each set of overridden and recorded nodes that `module` is run with.

    The functions refer to the module's current tensors, which may only change in place.
    """

    def __init__(self, module: GraphModule) -> None:
        self.module = module
        self._functions: dict[tuple[Any, ...], Callable[..., Any]] = {}

    def run(self, inputs: list[Any], overrides: Overrides, recorded_values: dict[str, Any]) -> Any:
        """Return the graph's output, and store the values of the nodes in `recorded_values`."""
        nodes = tuple(overrides)
        key = self.module.code, nodes, tuple(recorded_values)
        if key not in self._functions:
            self._functions[key] = self._generate_function(nodes, set(recorded_values))

        def call_override(index: int, values: list[Any]) -> Any:
            node = nodes[index]
            return overrides[node](node, dict(zip(node.all_input_nodes, values, strict=True)))

        return self._functions[key](call_override, recorded_values, *inputs)

    def _generate_function(
        self, overridden: tuple[Node, ...], recorded_names: set[str]
    ) -> Callable[..., Any]:
        graph, copies = Graph(), dict[Node, Node]()
        call_override, recorded_values = (
            graph.placeholder("_call_override"),
            graph.placeholder("_recorded_values"),
        )
        indices = {node: index for index, node in enumerate(overridden)}
        for node in self.module.graph.nodes:
            if node in indices:
                sources = [copies[source] for source in node.all_input_nodes]
                arguments = call_override, indices[node], sources
                copies[node] = graph.call_method("__call__", arguments)
            else:
                copies[node] = graph.node_copy(node, copies.__getitem__)
                copies[node].target = OPERATOR_WORKAROUNDS.get(node.target, node.target)
            if node.name in recorded_names:
                graph.call_function(operator.setitem, (recorded_values, node.name, copies[node]))
        return GraphModule(self.module, graph).forward

"""Rules for recurrent layers and cells.

A weight matrix has shape [gate count * hidden size, inputs]: one block of rows for each of the
cell's gates. A cell consumes its own hidden state, like any other input.
"""

import itertools

import numpy as np
from torch.fx import Node

from compressor.analysis.macs import RECURRENT_CELLS, RECURRENT_LAYERS
from compressor.analysis.rule_context import RuleContext, UnsupportedArguments, register_rule
from compressor.analysis.slots import Axis
from compressor.analysis.trace import Layout


@register_rule(" ".join(RECURRENT_CELLS))
def propagate_recurrent_cell(op: RuleContext) -> Layout | list[Layout]:
    """The steps of an unrolled loop share their weights, which ties their hidden units."""
    states = op["hx"] if op.name == "lstm_cell" else [op["hx"]]
    *batch, inputs = op.input_layout
    *state_batch, hidden = op.broadcast([op.get_layout(state) for state in states])
    # Scaling an input that is also a state would scale the state too.
    source = None if op.input_node in states else op.input_node
    _add_gate_consumer(op, op["w_ih"], op["b_ih"], inputs, hidden, source)
    _add_gate_consumer(op, op["w_hh"], op["b_hh"], hidden, hidden)
    op.set_unit_kind("neurons", hidden)
    layout = [*op.broadcast([batch, state_batch]), hidden]
    return [layout, layout] if op.name == "lstm_cell" else layout


@register_rule(" ".join(RECURRENT_LAYERS))
def propagate_recurrent_layer(op: RuleContext) -> list[Layout]:
    """All layers and directions share one state tensor, so they lose the same units.

    An LSTM with `proj_size` multiplies its `hidden` units by a further weight to get `outputs`.
    """
    if op["batch_sizes"]:
        raise UnsupportedArguments("with packed sequences")
    states = [op.get_layout(x) for x in (op["hx"] if op.name == "lstm" else [op["hx"]])]
    *sequence_axes, inputs = op.input_layout
    op.freeze(*sequence_axes, *(axis for state in states for axis in state[:-1]))
    outputs, hidden = states[0][-1], states[-1][-1]
    has_projection = len(outputs) != len(hidden)
    if has_projection:
        # ATen detects a projection by these sizes being different, so no cut may equalize them.
        op.freeze(hidden[: len(outputs) + 1])
        op.set_unit_kind("neurons", outputs)
    else:
        op.slots.tie(outputs, hidden)
    op.set_unit_kind("neurons", hidden)

    direction_count = 2 if op["bidirectional"] else 1
    parameter_count = len(op["params"]) // (direction_count * op["num_layers"])
    for index, parameters in enumerate(itertools.batched(op["params"], parameter_count)):
        input_bias, state_bias = parameters[2:4] if op["has_biases"] else (None, None)
        layer_inputs = inputs if index < direction_count else np.tile(outputs, direction_count)
        _add_gate_consumer(op, parameters[0], input_bias, layer_inputs, hidden)
        _add_gate_consumer(op, parameters[1], state_bias, outputs, hidden)
        if has_projection:
            op.slots.tie(outputs, op.get_layout(parameters[-1])[0])
            op.add_consumer(parameters[-1], 1, hidden, outputs)
    return [[*sequence_axes, np.tile(outputs, direction_count)], *states]


def _add_gate_consumer(
    op: RuleContext,
    weight: Node,
    bias: Node | None,
    inputs: Axis,
    hidden: Axis,
    source: Node | None = None,
) -> None:
    """Declare that `weight` consumes `inputs`, and tie each gate's block of rows to `hidden`."""
    rows = op.get_layout(weight)[0]
    op.slots.tie(rows, np.tile(hidden, len(rows) // len(hidden)))
    op.tie_vectors(rows, bias)
    op.add_consumer(weight, 1, inputs, rows, source=source)

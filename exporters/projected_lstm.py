"""Decompose an LSTM with `proj_size` into a scan. The ONNX LSTM operator has no projection."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

State = tuple[Tensor, Tensor]
"""The projected output [batch, proj_size] and the cell state [batch, hidden_size]."""


def decompose_projected_lstm(
    x: Tensor,
    states: Sequence[Tensor],
    parameters: Sequence[Tensor],
    has_biases: bool,
    layer_count: int,
    dropout: float,
    is_training: bool,
    is_bidirectional: bool,
    is_batch_first: bool,
) -> Any:
    """Compute `aten.lstm.input` in eval mode, or return NotImplemented if it has no projection."""
    if states[0].shape[-1] == states[1].shape[-1]:
        return NotImplemented
    cells = zip(*states, itertools.batched(parameters, 5 if has_biases else 3), strict=True)
    x, final_states = x.transpose(0, 1) if is_batch_first else x, []
    for layer in itertools.batched(cells, 2 if is_bidirectional else 1):
        outputs = []
        for is_reversed, (output, cell, weights) in enumerate(layer):
            y, state = _scan_sequence(x.flip(0) if is_reversed else x, (output, cell), weights)
            outputs.append(y.flip(0) if is_reversed else y)
            final_states.append(state)
        x = torch.cat(outputs, -1)
    final_outputs, final_cells = map(torch.stack, zip(*final_states, strict=True))
    return x.transpose(0, 1) if is_batch_first else x, final_outputs, final_cells


def _scan_sequence(x: Tensor, state: State, weights: Sequence[Tensor]) -> tuple[Tensor, State]:
    """Run one direction of one layer over `x`, of shape [length, batch, features]."""
    input_weight, state_weight, *biases, projection = weights
    gate_inputs = linear(x, input_weight, biases[0] + biases[1] if biases else None)
    output, cell, outputs = torch.ops.higher_order.scan(
        _run_step, [x.clone() for x in state], [gate_inputs], (state_weight, projection)
    )
    return outputs, (output, cell)


def _run_step(
    output: Tensor, cell: Tensor, gate_inputs: Tensor, state_weight: Tensor, projection: Tensor
) -> list[Tensor]:
    """Return the next `State`, followed by a copy of its output for the output sequence."""
    i, f, g, o = (gate_inputs + linear(output, state_weight)).chunk(4, -1)
    cell = f.sigmoid() * cell + i.sigmoid() * g.tanh()
    output = linear(o.sigmoid() * cell.tanh(), projection)
    return [output, cell, output.clone()]

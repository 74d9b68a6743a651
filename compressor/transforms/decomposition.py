"""Decompose layers along the directions that matter most to the loss.

Let A be the second moments of a layer's inputs, and G those of its output gradients. A weight
error E then increases the loss by about tr(G E A Eᵀ), so the best low-rank approximation of the
weight W follows the singular vectors of G^½ W A^½.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from compressor.graph.factors import INNER_SUFFIX, Factors, get_spatial_argument, to_matrix
from compressor.graph.network import Network
from compressor.graph.nodes import get_argument, get_operator_name
from compressor.training.importance import ROWS_PER_BATCH
from compressor.training.objective import Objective
from exporters.resizing import get_batch_size
from exporters.signature import Inputs, name_outputs

INPUT_DAMPING, GRADIENT_DAMPING = 0.01, 0.1


class _LayerSample(NamedTuple):
    """One layer's tensors for one batch."""

    name: str
    example_count: int
    input: Tensor
    output: Tensor
    gradient: Tensor
    """Of the Fisher loss, with respect to `output`."""


def is_convolution(node: Node) -> bool:
    return get_operator_name(node) == "conv2d"


def decompose_layers(
    network: Network, layers: list[Node], objective: Objective, batches: Iterable[Inputs]
) -> dict[str, Factors]:
    """Return full-rank factors for each of `layers`, in descending order of importance."""
    nodes = {node.name: node for node in layers}
    weights = {node.name: network.get_tensor(get_argument(node, "weight")) for node in layers}
    input_moments: dict[str, Tensor] = defaultdict(lambda: torch.zeros(()))
    gradient_moments: dict[str, Tensor] = defaultdict(lambda: torch.zeros(()))
    for sample in _sample_layers(network, list(nodes), objective, batches):
        name = sample.name
        inputs, gradients = _sample_rows(nodes[name], weights[name], sample)
        input_moments[name] = input_moments[name] + (inputs.T @ inputs).cpu()
        gradient_moments[name] = gradient_moments[name] + (gradients.T @ gradients).cpu()
    return {
        name: _compute_factors(
            to_matrix(weight.detach()),
            _compute_damped_root(gradient_moments[name], GRADIENT_DAMPING),
            _compute_damped_root(input_moments[name], INPUT_DAMPING),
        )
        for name, weight in weights.items()
    }


def score_directions(
    split_network: Network, layers: list[Node], objective: Objective, batches: Iterable[Inputs]
) -> dict[str, Tensor]:
    """Return the squared gate gradient of each inner channel, with shape [rank] for each layer."""
    nodes = {node.name + INNER_SUFFIX: node for node in layers}
    scores: dict[str, Tensor] = defaultdict(lambda: torch.zeros(()))
    for sample in _sample_layers(split_network, list(nodes), objective, batches):
        node = nodes[sample.name]
        channel_dim = 1 if is_convolution(node) else -1
        rows = (sample.output * sample.gradient).movedim(channel_dim, -1).flatten(0, -2)
        by_example = rows.unflatten(0, (math.gcd(sample.example_count, len(rows)), -1))
        gate_gradients = by_example.sum(1, dtype=torch.float32)
        scores[node.name] = scores[node.name] + gate_gradients.square().sum(0).cpu()
    return scores


def _sample_layers(
    network: Network, names: list[str], objective: Objective, batches: Iterable[Inputs]
) -> Iterator[_LayerSample]:
    sources = {n.name: n.all_input_nodes[0].name for n in network.graph.nodes if n.name in names}
    precision = objective.precision
    precision.prepare_network(network)
    for inputs in batches:
        values = dict.fromkeys([*sources, *sources.values()], torch.empty(0))
        with precision.autocast():
            outputs = name_outputs(network.run(precision.move_to_device(inputs), {}, values))
        loss = objective.task.compute_fisher_loss(outputs)
        gradients = torch.autograd.grad(loss, [values[n] for n in names], materialize_grads=True)
        for name, gradient in zip(names, gradients, strict=True):
            layer_input, output = values[sources[name]].detach(), values[name].detach()
            yield _LayerSample(name, get_batch_size(inputs), layer_input, output, gradient)
    precision.release_network(network)


def _sample_rows(node: Node, weight: Tensor, sample: _LayerSample) -> tuple[Tensor, Tensor]:
    """Return random rows of inputs and of gradients, as wide as the columns and rows of W."""
    if not is_convolution(node):
        inputs, gradients = (x.reshape(-1, x.shape[-1]) for x in (sample.input, sample.gradient))
        indices = torch.randperm(len(inputs))[:ROWS_PER_BATCH]
        gradients = gradients[indices].float()
        # Weighting by the gradient norm excludes padding tokens.
        return inputs[indices].float() * gradients.norm(dim=1, keepdim=True).sqrt(), gradients
    height, width = weight.shape[2:]
    inputs = _sample_strips(sample.input, height).flatten(1)
    gradients = _sample_strips(sample.gradient.mT, width).flip(-1)
    if get_spatial_argument(node, "stride")[1] > 1:
        # With a stride, two kernel positions never read one input: random signs decorrelate them.
        gradients = gradients * torch.randn(len(gradients), 1, width).sign().to(gradients)
    return inputs, gradients.flatten(1)


def _sample_strips(feature_map: Tensor, height: int) -> Tensor:
    """Return random vertical strips of [batch, channels, H, W], as [rows, channels, height]."""
    strips = F.pad(feature_map, (0, 0, height // 2, height // 2)).unfold(2, height, 1)
    count = min(ROWS_PER_BATCH, strips[:, 0, :, :, 0].numel())
    example, row, column = (torch.randint(strips.shape[dim], [count]) for dim in (0, 2, 3))
    return strips[example, :, row, column].float()


def _compute_damped_root(moments: Tensor, damping: float) -> Tensor:
    """Return the Cholesky factor of `moments`, normalized and with a ridge of `damping`."""
    scaled = moments.nan_to_num(0, 0, 0) / (moments.diagonal().mean() + 1e-30)
    return torch.linalg.cholesky(scaled + torch.diag(damping * (scaled.diagonal() + 0.2)))


def _compute_factors(weight: Tensor, left: Tensor, right: Tensor) -> Factors:
    """Factorize `weight` by the SVD of `left.T @ weight @ right`, with balanced norms."""
    if len(weight) > weight.shape[1]:  # solve the smaller eigenproblem
        transposed = _compute_factors(weight.T, right, left)
        return Factors(transposed.first.T, transposed.second.T)
    weighted = left.T @ weight
    whitened = weighted @ right
    u = torch.linalg.eigh(whitened @ whitened.T).eigenvectors.flip(1)
    second = torch.linalg.solve_triangular(left.T, u, upper=True)
    first = u.T @ weighted
    balance = (first.norm(dim=1) / second.norm(dim=0)).sqrt().clamp_min(1e-12)
    return Factors(second * balance, first / balance[:, None])

"""The teacher network, with a cache: its forward pass can cost more than a small student's step."""

import hashlib

import psutil
import torch
from torch import Tensor

from compressor.graph.generated_code import GeneratedCode
from compressor.graph.network import Network
from compressor.training.batch_norm import fold_batch_norms
from compressor.training.precision import Precision
from exporters.resizing import get_batch_size, resize_batch
from exporters.signature import Inputs, name_outputs

CACHE_BYTES = min(2**31, psutil.virtual_memory().total // 8)
ENTRY_OVERHEAD_BYTES = 1000
CHUNK_SIZE = 8
FEATURE_PREFIX = "<feature>"
"""Distinguishes features from outputs in a cache entry."""

type NamedTensors = dict[str, Tensor]


class Teacher:
    """Computes distillation targets without gradients.

    Args:
        output_names: the student's names for the outputs, in order.
        feature_nodes: the names of the nodes whose values are returned as features.
        uses_cache: whether results are cached for each example.
        is_reproducible: whether results must not depend on the cache's contents.
    """

    def __init__(
        self,
        network: Network,
        precision: Precision,
        output_names: list[str],
        feature_nodes: list[str],
        uses_cache: bool = True,
        is_reproducible: bool = False,
    ) -> None:
        if precision.device == "cpu":  # On a GPU, adding the bias is a kernel of equal cost.
            network = fold_batch_norms(network, feature_nodes)
        self.network, self.precision = precision.create_frozen_view(network), precision
        self.network.generated_code = GeneratedCode(self.network.body)
        self.output_names, self.feature_nodes = output_names, feature_nodes
        self.uses_cache, self.is_reproducible = uses_cache, is_reproducible
        # Keyed by a hash of the inputs, so that each augmentation has its own entry.
        self.cache: dict[bytes, NamedTensors] = {}
        self.free_bytes = CACHE_BYTES

    def __call__(self, inputs: Inputs) -> tuple[NamedTensors, NamedTensors]:
        """Return the floating-point outputs in float32, and the features in bfloat16."""
        tensors = self._run_cached(inputs) if self.uses_cache else self._run_network(inputs)
        features = {name: tensors.pop(FEATURE_PREFIX + name) for name in set(self.feature_nodes)}
        return tensors, features

    def _run_cached(self, inputs: Inputs) -> NamedTensors:
        keys = [_hash_example(example) for example in zip(*inputs.values(), strict=True)]
        misses = [index for index, key in enumerate(keys) if key not in self.cache]
        rows = [self.cache.get(key, {}) for key in keys]
        if misses:
            computed = self._run_in_chunks({name: x[misses] for name, x in inputs.items()})
            if not _is_batched(computed, len(misses)):
                return self._run_without_cache(inputs)
            for position, index in enumerate(misses):
                rows[index] = row = {name: y[position] for name, y in computed.items()}
                self.free_bytes -= ENTRY_OVERHEAD_BYTES + sum(y.nbytes for y in row.values())
                if self.free_bytes > 0:
                    self.cache[keys[index]] = row
        if not _have_equal_shapes(rows):
            return self._run_without_cache(inputs)
        return {name: torch.stack([row[name] for row in rows]) for name in rows[0]}

    def _run_without_cache(self, inputs: Inputs) -> NamedTensors:
        """Disable the cache, because the results cannot be split by example."""
        self.uses_cache, self.cache = False, {}
        return self._run_network(inputs)

    def _run_in_chunks(self, inputs: Inputs) -> NamedTensors:
        """Rounding depends on the batch size, so a reproducible run always uses `CHUNK_SIZE`."""
        if not self.is_reproducible:
            return self._run_network(inputs)
        batch_size, parts = get_batch_size(inputs), []
        for start in range(0, batch_size, CHUNK_SIZE):
            chunk = {name: x[start : start + CHUNK_SIZE] for name, x in inputs.items()}
            parts.append(self._run_network(resize_batch(chunk, CHUNK_SIZE)))
        if not (_is_batched(parts[0], CHUNK_SIZE) and _have_equal_shapes(parts)):
            return self._run_network(inputs)
        return {name: torch.cat([part[name] for part in parts])[:batch_size] for name in parts[0]}

    def _run_network(self, inputs: Inputs) -> NamedTensors:
        features = dict.fromkeys(self.feature_nodes, torch.empty(0))
        with torch.no_grad(), self.precision.autocast():
            outputs = name_outputs(self.network.run(inputs, {}, features)).values()
        named = zip(self.output_names, outputs, strict=True)
        floats = {name: y.float().clone() for name, y in named if y.is_floating_point()}
        return floats | {FEATURE_PREFIX + name: x.bfloat16() for name, x in features.items()}


def _is_batched(tensors: NamedTensors, batch_size: int) -> bool:
    return all(y.shape[:1] == (batch_size,) for y in tensors.values())


def _have_equal_shapes(results: list[NamedTensors]) -> bool:
    return all(y.shape == results[0][name].shape for row in results for name, y in row.items())


def _hash_example(example: tuple[Tensor, ...]) -> bytes:
    digest = hashlib.sha1(usedforsecurity=False)
    for x in example:
        digest.update(repr(x.shape).encode())
        digest.update(x.contiguous().numpy().tobytes())
    return digest.digest()

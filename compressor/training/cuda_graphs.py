"""Replay a function as a CUDA graph, which launches all of its kernels in one host call."""

import warnings
from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

WARMUP_CALLS = 3
"""Eager calls for each input shape. They initialize libraries and move state to the device."""
MIN_FREE_MEMORY_FRACTION = 0.4
MAX_GRAPH_COUNT = 64


@dataclass(frozen=True)
class CapturedCall[Result]:
    graph: torch.cuda.CUDAGraph
    arguments: list[Tensor]
    """The static input buffers."""
    result: Result
    """Its tensors are overwritten by each replay."""


class GraphedFunction[Argument, Result]:
    """Calls `function`, through one graph for each recurring shape of its argument's tensors.

    `function` must keep its state in tensors that it updates in place. If its last warm-up call
    waits for the device, as data-dependent shapes do, or if capturing fails, it runs eagerly from
    then on. A result is valid until the next call.
    """

    def __init__(self, function: Callable[[Argument], Result]) -> None:
        self.function, self.is_capturable = function, True
        self.graphs: dict[Hashable, CapturedCall[Result]] = {}
        self._call_counts = Counter[Hashable]()
        self._stream, self._memory_pool = torch.cuda.Stream(), torch.cuda.graph_pool_handle()

    def __call__(self, argument: Argument) -> Result:
        leaves = tree_leaves(argument)
        if not (self.is_capturable and all(x is None or isinstance(x, Tensor) for x in leaves)):
            return self.function(argument)
        tensors = [x for x in leaves if x is not None]
        key = tuple((x.shape, x.dtype) for x in tensors)
        self._call_counts[key] += 1
        if self._call_counts[key] == WARMUP_CALLS + 1 and self._has_capacity():
            self._capture_graph(key, argument)
        if not (captured := self.graphs.get(key)):
            return self._call_eagerly(argument, self._call_counts[key] == WARMUP_CALLS)
        for buffer, x in zip(captured.arguments, tensors, strict=True):
            buffer.copy_(x)
        captured.graph.replay()
        return captured.result

    def _has_capacity(self) -> bool:
        free_bytes, total_bytes = torch.cuda.mem_get_info()
        free_bytes += torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
        has_memory = free_bytes > MIN_FREE_MEMORY_FRACTION * total_bytes
        return has_memory and len(self.graphs) < MAX_GRAPH_COUNT

    def _capture_graph(self, key: Hashable, argument: Argument) -> None:
        buffers, graph = tree_map_only(Tensor, Tensor.clone, argument), torch.cuda.CUDAGraph()
        generator = torch.cuda.default_generators[torch.cuda.current_device()]
        generator_state, stream = generator.clone_state(), torch.cuda.current_stream()
        try:
            with torch.cuda.graph(graph, self._memory_pool, self._stream):
                result = self.function(buffers)
        except RuntimeError:  # An aborted capture restores neither the stream nor the generator.
            torch.cuda.set_stream(stream)
            generator.graphsafe_set_state(generator_state)
            self.is_capturable = False
        else:
            tensors = [x for x in tree_leaves(buffers) if x is not None]
            self.graphs[key] = CapturedCall(graph, tensors, result)

    def _call_eagerly(self, argument: Argument, detects_synchronization: bool) -> Result:
        """Run on the capture stream, to which autograd and cuBLAS bind lazily created state."""
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            if detects_synchronization:
                result = self._call_without_synchronization(argument)
            else:
                result = self.function(argument)
        torch.cuda.current_stream().wait_stream(self._stream)
        return result

    def _call_without_synchronization(self, argument: Argument) -> Result:
        """Call `function`; if it synchronizes, disable capturing and call it again."""
        previous_mode = torch.cuda.get_sync_debug_mode()
        try:
            with warnings.catch_warnings(action="ignore"):  # The mode announces that it is new.
                torch.cuda.set_sync_debug_mode("error")
            return self.function(argument)
        except Exception:  # Any unrelated error is raised again by the second call.
            self.is_capturable = False
        finally:
            torch.cuda.set_sync_debug_mode(previous_mode)
        return self.function(argument)

"""The device, dtype and memory format of training, selected by timing trial steps."""

import itertools
import math
import time
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch

from compressor.core.devices import copy_to_device
from compressor.graph.network import Network
from compressor.graph.nodes import get_argument, get_operator_name, is_exclusive_tensor
from exporters.signature import Inputs, name_outputs

TRIAL_SECONDS = 0.5
AUTOCAST_LAYERS = ("linear", "conv1d", "conv2d", "conv3d")


@dataclass(frozen=True)
class Precision:
    bfloat16: bool = False
    channels_last: bool = False
    device: str = "cpu"

    @property
    def gate_device(self) -> str:
        """The cost polynomial is evaluated in float64, which Apple's GPUs lack."""
        return "cpu" if self.device == "mps" else self.device

    def autocast(self) -> AbstractContextManager[Any]:
        return (
            torch.autocast(self.device.partition(":")[0], torch.bfloat16)
            if self.bfloat16
            else nullcontext()
        )

    def move_to_device[T](self, tensors: T) -> T:
        return copy_to_device(tensors, self.device)

    def create_inference_view(self, network: Network) -> Network:
        """Return a view of `network` on the device, without moving `network` itself."""
        self.prepare_network(view := network.copy_sharing_weights())
        return view

    def create_frozen_view(self, network: Network) -> Network:
        """Return an inference view whose layer weights are cast once, not in each autocast."""
        view = self.create_inference_view(network).requires_grad_(False)
        for node in view.graph.nodes if self.bfloat16 else ():
            if get_operator_name(node) in AUTOCAST_LAYERS and is_exclusive_tensor(
                weight := get_argument(node, "weight")
            ):
                view.get_tensor(weight).data = view.get_tensor(weight).data.bfloat16()
        return view

    def prepare_network(self, network: Network) -> None:
        """Move `network` in place. Convolutions adopt the memory format of their weights."""
        network.to(self.device)
        if self.channels_last:
            for weight in network.parameters():
                if weight.ndim == 4:
                    weight.data = weight.data.to(memory_format=torch.channels_last)

    def release_network(self, network: Network) -> None:
        """Move `network` back to the CPU and to contiguous format, as other stages expect."""
        for weight in network.cpu().parameters():
            weight.data = weight.data.contiguous()


def cpu_has_bfloat16() -> bool:
    return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()


def find_fastest_precision(network: Network, inputs: Inputs, device: str) -> Precision:
    """Time forward and backward on `inputs` in each dtype and memory format; return the best."""
    has_images = any(weight.ndim == 4 for weight in network.parameters())
    if device.startswith("cuda") and torch.cuda.is_bf16_supported(including_emulation=False):
        # Launch overhead would dominate a trial's time, but not that of a replayed CUDA graph.
        precision = Precision(True, has_images, device)
        if math.isfinite(_measure_step_seconds(network, copy_to_device(inputs, device), precision)):
            return precision
    supports_bfloat16 = cpu_has_bfloat16() or device != "cpu"
    seconds: dict[Precision, float] = {}
    # Ordered by prior likelihood, because a large model exceeds TRIAL_SECONDS before the last.
    for choice in dict.fromkeys(itertools.product((supports_bfloat16, False), (has_images, False))):
        precision = Precision(choice[0], choice[1], device)
        seconds[precision] = _measure_step_seconds(
            network, precision.move_to_device(inputs), precision
        )
        if sum(filter(math.isfinite, seconds.values())) > TRIAL_SECONDS:
            break
    return min(seconds, key=seconds.__getitem__)


def _measure_step_seconds(network: Network, inputs: Inputs, precision: Precision) -> float:
    network = precision.create_inference_view(network)
    times: list[float] = []
    while len(times) < 2 or (sum(times) < 0.2 and len(times) < 10):
        start = time.perf_counter()
        try:
            with precision.autocast():
                outputs = name_outputs(network.run(inputs, {})).values()
            torch.stack([y.float().mean() for y in outputs]).sum().backward()
            next(iter(outputs)).flatten()[:1].cpu()  # Synchronizes with the device.
        except RuntimeError:  # An operator does not support this dtype or memory format.
            return math.inf
        times.append(time.perf_counter() - start)
    return min(times)

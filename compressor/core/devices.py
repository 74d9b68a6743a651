"""Copy tensors between the host and a training device."""

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only


def copy_to_device[T](tensors: T, device: str) -> T:
    """Move each tensor in the nesting `tensors`. The host does not wait for a copy to CUDA."""
    is_cuda = torch.device(device).type == "cuda"

    def copy(x: Tensor) -> Tensor:
        if is_cuda and x.is_cpu:
            return x.contiguous().pin_memory().to(device, non_blocking=True)
        return x.to(device)

    return tree_map_only(Tensor, copy, tensors)

"""Read files and tensors for hashing."""

import hashlib
from pathlib import Path

import torch
from torch import Tensor


def compute_file_checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def view_as_bytes(tensor: Tensor) -> memoryview:
    """Return the elements in row-major order. Unlike NumPy, this supports bfloat16."""
    # view() requires a stride of exactly 1, which a contiguous single element may lack.
    flat = tensor.detach().cpu().contiguous().as_strided([tensor.numel()], [1])
    return flat.view(torch.uint8).numpy().data

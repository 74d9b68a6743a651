"""MNIST and CIFAR-10 for the reference models.

If GATECUT_DATA names a directory with mnist/{train,test}.npz and cifar10/{train10k,test}.npz, those
are read. Otherwise torchvision downloads the data.
"""

import os
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.data import DataLoader, TensorDataset

MEAN, STD = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
MNIST_VAL_SIZE = 5000


def load_arrays(name: str, split: str) -> tuple[Tensor, Tensor]:
    """Return the uint8 pixels and the labels of `split` ("train" or "test") of dataset `name`."""
    if root := os.environ.get("GATECUT_DATA"):
        file_stem = "train10k" if (name, split) == ("CIFAR10", "train") else split
        with np.load(Path(root, name.lower(), f"{file_stem}.npz")) as arrays:
            return torch.tensor(arrays["x"]), torch.tensor(arrays["y"]).long()
    from torchvision import datasets

    dataset = getattr(datasets, name)(
        Path.home() / ".cache/gatecut", split == "train", download=True
    )
    return torch.as_tensor(dataset.data), torch.as_tensor(dataset.targets)


def load_mnist(split: str, rows: slice = slice(None)) -> TensorDataset:
    pixels, labels = load_arrays("MNIST", split)
    return TensorDataset(pixels[rows, None] / 255, labels[rows])


def mnist_train() -> TensorDataset:
    return load_mnist("train", slice(-MNIST_VAL_SIZE))


def mnist_shifted() -> DataLoader:
    """The training digits, translated at random by up to one pixel."""
    return create_augmenting_loader(mnist_train(), shift=1, flip=False)


def mnist_val() -> TensorDataset:
    return load_mnist("train", slice(-MNIST_VAL_SIZE, None))


def mnist_test() -> TensorDataset:
    return load_mnist("test")


def load_cifar(split: str, per_class: int = 1000) -> TensorDataset:
    pixels, labels = load_arrays("CIFAR10", split)
    rows = torch.cat([(labels == c).nonzero()[:per_class, 0] for c in range(10)])
    return TensorDataset((pixels[rows].permute(0, 3, 1, 2) / 255 - MEAN) / STD, labels[rows])


def cifar_train(per_class: int = 1000) -> DataLoader:
    return create_augmenting_loader(load_cifar("train", per_class), shift=4, flip=True)


def cifar_test() -> TensorDataset:
    return load_cifar("test")


def create_augmenting_loader(data: TensorDataset, shift: int, flip: bool) -> DataLoader:
    """Translate each image by up to `shift` pixels and, with `flip`, mirror half of them."""
    images, labels = data.tensors

    def collate_rows(rows: list[int]) -> tuple[Tensor, Tensor]:
        size, padded = images.shape[-1], F.pad(images[rows], [shift] * 4)
        corners = torch.randint(2 * shift + 1, (len(rows), 2)).tolist()
        pairs = zip(padded, corners, strict=True)
        batch = torch.stack([x[:, i : i + size, j : j + size] for x, (i, j) in pairs])
        is_flipped = (torch.rand(len(rows), 1, 1, 1) < 0.5) & flip
        return torch.where(is_flipped, batch.flip(3), batch), labels[rows]

    return DataLoader(range(len(images)), batch_size=64, collate_fn=collate_rows)

"""The demo network: a Fashion-MNIST classifier of 22 million MACs, and its sample of the data."""

from collections import OrderedDict
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.utils.data import TensorDataset

SAMPLE_PATH = Path(__file__).with_name("sample.npz")


def build() -> nn.Module:
    def build_stage(in_channels: int, out_channels: int) -> list[nn.Module]:
        convolution = nn.Conv2d(in_channels, out_channels, 3, padding=1, bias=False)
        return [convolution, nn.BatchNorm2d(out_channels), nn.ReLU()]

    features = nn.Sequential(
        *build_stage(1, 32),
        nn.MaxPool2d(2),
        *build_stage(32, 64),
        *build_stage(64, 64),
        nn.MaxPool2d(2),
        *build_stage(64, 128),
        *build_stage(128, 128),
        nn.MaxPool2d(2),
    )
    classifier = nn.Sequential(
        nn.Flatten(), nn.Linear(128 * 3 * 3, 128), nn.ReLU(), nn.Linear(128, 10)
    )
    return nn.Sequential(OrderedDict(features=features, classifier=classifier))


def create_dataset(pixels: np.ndarray, labels: np.ndarray) -> TensorDataset:
    """Convert uint8 `pixels` [N, 28, 28] to the network's input, [N, 1, 28, 28] in [0, 1]."""
    return TensorDataset(torch.tensor(pixels)[:, None] / 255, torch.tensor(labels).long())


def train() -> TensorDataset:
    with np.load(SAMPLE_PATH) as sample:
        return create_dataset(sample["train_x"], sample["train_y"])


def test() -> TensorDataset:
    with np.load(SAMPLE_PATH) as sample:
        return create_dataset(sample["test_x"], sample["test_y"])

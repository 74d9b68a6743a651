"""The MNIST networks of the L0 and DECORE papers, untrained."""

from collections import OrderedDict

from torch import nn


def mlp() -> nn.Module:
    """The multilayer perceptron with layer widths 784-300-100."""
    return _build_sequential(
        flatten=nn.Flatten(),
        fc1=nn.Linear(784, 300),
        relu1=nn.ReLU(),
        fc2=nn.Linear(300, 100),
        relu2=nn.ReLU(),
        fc3=nn.Linear(100, 10),
    )


def lenet5() -> nn.Module:
    """LeNet-5-Caffe, with layer widths 20-50-800-500."""
    return _build_sequential(
        conv1=nn.Conv2d(1, 20, 5),
        pool1=nn.Sequential(nn.ReLU(), nn.MaxPool2d(2)),
        conv2=nn.Conv2d(20, 50, 5),
        pool2=nn.Sequential(nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()),
        fc1=nn.Linear(800, 500),
        relu=nn.ReLU(),
        fc2=nn.Linear(500, 10),
    )


def four_convolutions() -> nn.Module:
    """A four-layer CNN that outputs probabilities. DECORE's results on it vary between runs."""

    def build_convolution(in_channels: int, out_channels: int) -> list[nn.Module]:
        return [nn.Conv2d(in_channels, out_channels, 3, padding=1), nn.ReLU()]

    return _build_sequential(
        stage1=nn.Sequential(*build_convolution(1, 8), *build_convolution(8, 16), nn.MaxPool2d(2)),
        stage2=nn.Sequential(
            *build_convolution(16, 32), *build_convolution(32, 64), nn.MaxPool2d(2)
        ),
        hidden=nn.Sequential(nn.Flatten(), nn.Linear(3136, 128), nn.ReLU()),
        classifier=nn.Sequential(nn.Linear(128, 10), nn.Softmax(1)),
    )


def _build_sequential(**layers: nn.Module) -> nn.Module:
    return nn.Sequential(OrderedDict(layers))

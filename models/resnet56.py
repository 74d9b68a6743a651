"""The CIFAR ResNet-56 (He et al., 2016), with the key names of Yerlan Idelbayev's checkpoint."""

import torch.nn.functional as F
from torch import Tensor, nn


class Block(nn.Module):
    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.channel_padding = (out_channels - in_channels) // 2
        self.conv1 = nn.Conv2d(
            in_channels, out_channels, 3, out_channels // in_channels, padding=1, bias=False
        )
        self.bn1 = nn.BatchNorm2d(out_channels)
        self.conv2 = nn.Conv2d(out_channels, out_channels, 3, padding=1, bias=False)
        self.bn2 = nn.BatchNorm2d(out_channels)

    def compute_shortcut(self, x: Tensor) -> Tensor:
        """The parameter-free shortcut: subsample by 2, and zero-pad the channels on both sides."""
        if not self.channel_padding:
            return x
        return F.pad(x[:, :, ::2, ::2], (0, 0, 0, 0, self.channel_padding, self.channel_padding))

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(
            self.bn2(self.conv2(F.relu(self.bn1(self.conv1(x))))) + self.compute_shortcut(x)
        )


class ResNet56(nn.Module):
    def __init__(self, block: type[Block] = Block) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(3, 16, 3, padding=1, bias=False)
        self.bn1 = nn.BatchNorm2d(16)
        self.layer1, self.layer2, self.layer3 = (
            nn.Sequential(
                block(in_channels, out_channels),
                *(block(out_channels, out_channels) for _ in range(8)),
            )
            for in_channels, out_channels in ((16, 16), (16, 32), (32, 64))
        )
        self.linear = nn.Linear(64, 10)

    def forward(self, x: Tensor) -> Tensor:
        x = self.layer3(self.layer2(self.layer1(F.relu(self.bn1(self.conv1(x))))))
        return self.linear(x.mean((2, 3)))

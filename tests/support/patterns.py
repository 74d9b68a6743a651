"""Reference architectures for tests and the gallery benchmark."""

import torch
import torch.nn.functional as F
from torch import nn


def create_conv_block(inputs, outputs, kernel=3, stride=1, norm=nn.BatchNorm2d):
    convolution = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    return nn.Sequential(convolution, norm(outputs), nn.SiLU())


class UNet(nn.Module):
    def __init__(self, width=32):
        super().__init__()

        def create_block(inputs, outputs):
            return create_conv_block(
                inputs, outputs, norm=lambda channels: nn.GroupNorm(4, channels)
            )

        self.down1 = nn.Sequential(create_block(3, width), create_block(width, width))
        self.down2 = nn.Sequential(
            create_block(width, 2 * width), create_block(2 * width, 2 * width)
        )
        self.bottom = create_block(2 * width, 4 * width)
        self.up2 = nn.ConvTranspose2d(4 * width, 2 * width, 2, 2)
        self.merge2 = create_block(4 * width, 2 * width)
        self.merge1 = create_block(3 * width, width)
        self.head = nn.Conv2d(width, 3, 1)

    def forward(self, image):
        fine = self.down1(image)
        coarse = self.down2(F.max_pool2d(fine, 2))
        x = self.up2(self.bottom(F.max_pool2d(coarse, 2)))
        x = F.interpolate(self.merge2(torch.cat([x, coarse], 1)), scale_factor=2, mode="bilinear")
        return self.head(self.merge1(torch.cat([x, fine], 1)))


class C2f(nn.Module):
    def __init__(self, width=64):
        super().__init__()
        self.stem = create_conv_block(3, width, stride=2)
        self.expand = create_conv_block(width, 2 * width, 1)
        self.blocks = nn.ModuleList(
            nn.Sequential(create_conv_block(width, width), create_conv_block(width, width))
            for _ in range(2)
        )
        self.merge = create_conv_block(4 * width, 2 * width, 1)
        self.boxes = nn.Conv2d(2 * width, 4, 1)
        self.scores = nn.Conv2d(2 * width, 5, 1)

    def forward(self, image):
        parts = list(self.expand(self.stem(image)).chunk(2, 1))
        for block in self.blocks:
            parts.append(parts[-1] + block(parts[-1]))
        x = self.merge(torch.cat(parts, 1))
        return {"boxes": self.boxes(x), "scores": self.scores(x)}


class Upscaler(nn.Module):
    def __init__(self, width=32):
        super().__init__()
        self.head = nn.Conv2d(3, width, 3, padding=1)
        self.body = nn.Sequential(
            nn.Conv2d(width, width, 3, padding=1),
            nn.PReLU(width),
            nn.Conv2d(width, width, 3, padding=1),
        )
        self.expand = nn.utils.parametrizations.weight_norm(
            nn.Conv2d(width, 4 * width, 3, padding=1)
        )
        self.tail = nn.Conv2d(width, 3, 3, padding=1)

    def forward(self, image):
        x = self.head(image)
        return self.tail(F.pixel_shuffle(self.expand(x + self.body(x)), 2))


class LeNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1, self.conv2 = nn.Conv2d(1, 20, 5), nn.Conv2d(20, 50, 5)
        self.fc1, self.fc2 = nn.Linear(800, 500), nn.Linear(500, 10)

    def forward(self, x):
        x = F.max_pool2d(F.relu(self.conv1(x)), 2)
        x = F.max_pool2d(F.relu(self.conv2(x)), 2)
        return self.fc2(F.relu(self.fc1(x.view(-1, 800))))


class EncoderClassifier(nn.Module):
    def __init__(self, width=128, layers=2):
        super().__init__()
        self.embedding = nn.Embedding(1000, width)
        layer = nn.TransformerEncoderLayer(width, 4, 4 * width, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, layers)
        self.head = nn.Linear(width, 3)

    def forward(self, input_ids, attention_mask):
        x = self.encoder(self.embedding(input_ids), src_key_padding_mask=attention_mask == 0)
        return self.head(x[:, 0])


class RecurrentClassifier(nn.Module):
    def __init__(self, width=128, cell=nn.LSTM, bidirectional=False):
        super().__init__()
        self.embedding = nn.Embedding(1000, width // 2)
        self.recurrent = cell(width // 2, width, 2, batch_first=True, bidirectional=bidirectional)
        self.head = nn.Linear(width * (1 + bidirectional), 3)

    def forward(self, input_ids):
        return self.head(self.recurrent(self.embedding(input_ids))[0][:, -1])

"""Create the demo's weights and sample from Debian's dataset-fashion-mnist: `python recipe.py`.

`full_train` and `full_test` also serve as data factories for the whole data set.
"""

import gzip
from pathlib import Path

import network
import numpy as np
import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch.utils.data import DataLoader, TensorDataset

SOURCE_DIRECTORY = Path("/usr/share/datasets/fashion-mnist")
EPOCH_COUNT = 10


def read_split(split: str) -> tuple[np.ndarray, np.ndarray]:
    def read_idx(name: str, header_size: int) -> np.ndarray:
        compressed = (SOURCE_DIRECTORY / f"{split}-{name}-ubyte.gz").read_bytes()
        return np.frombuffer(gzip.decompress(compressed), np.uint8, offset=header_size)

    return read_idx("images-idx3", 16).reshape(-1, 28, 28), read_idx("labels-idx1", 8)


def full_train() -> TensorDataset:
    return network.create_dataset(*read_split("train"))


def full_test() -> TensorDataset:
    return network.create_dataset(*read_split("t10k"))


def main() -> None:
    (train_x, train_y), (test_x, test_y) = read_split("train"), read_split("t10k")
    np.savez_compressed(
        network.SAMPLE_PATH,
        train_x=train_x[:6000],
        train_y=train_y[:6000],
        test_x=test_x[:2000],
        test_y=test_y[:2000],
    )

    torch.manual_seed(0)
    model = network.build()
    batches = DataLoader(full_train(), batch_size=128, shuffle=True)
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.05)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, 3e-3, total_steps=EPOCH_COUNT * len(batches)
    )
    for _ in range(EPOCH_COUNT):
        for images, labels in batches:
            is_unflipped = torch.rand(len(images), 1, 1, 1) < 0.5
            with torch.autocast("cpu", torch.bfloat16):
                loss = F.cross_entropy(model(images.where(is_unflipped, images.flip(3))), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
    save_file(model.state_dict(), network.SAMPLE_PATH.with_name("weights.safetensors"))

    model.eval()
    with torch.no_grad():
        is_correct = [model(x).argmax(1) == y for x, y in DataLoader(full_test(), batch_size=500)]
    print(f"test accuracy {torch.cat(is_correct).float().mean():.2%}")


if __name__ == "__main__":
    main()

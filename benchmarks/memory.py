"""Peak memory with a model above 2 GB, and with ten times the data.

python benchmarks/memory.py export compress data
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from PIL import Image

SCRIPT = Path(__file__).absolute()


def build_large_model():
    import transformers

    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 16}
    config = transformers.BertConfig(vocab_size=1000, num_hidden_layers=11, **sizes)
    return transformers.BertForSequenceClassification(config)


def generate_tokens():
    return {"input_ids": torch.randint(1000, (200, 8))}


def build_wide_model():
    """Few MACs, but large feature maps that quickly fill the teacher's cache."""
    layers = [torch.nn.Conv2d(3, 256, 2, 2), torch.nn.ReLU(), torch.nn.AdaptiveAvgPool2d(1)]
    return torch.nn.Sequential(*layers, torch.nn.Flatten(), torch.nn.Linear(256, 10))


def measure_peak_memory(title, *arguments, unit=1e9):
    with tempfile.TemporaryDirectory() as output_directory:
        command, start_time = (
            [sys.executable, "-m", "compressor", *arguments, "-o", output_directory],
            time.time(),
        )
        process = subprocess.Popen(command, stdout=sys.stderr)
        _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    print(
        f"{title}: {usage.ru_maxrss * 1024 / unit:.2f}, in {time.time() - start_time:.0f} s",
        flush=True,
    )


def measure_data_scaling():
    generator = np.random.default_rng(0)
    for count in (6000, 60_000):
        with tempfile.TemporaryDirectory() as directory:
            for i in range(count):
                Image.fromarray(generator.integers(256, size=(64, 64, 3), dtype="B")).save(
                    f"{directory}/{i}.bmp"
                )
            options = ["--data", directory, "--macs=0.5", "--epochs=1", "--distill=mse"]
            measure_peak_memory(
                f"GB with {count} images", "compress", f"{SCRIPT}:build_wide_model", *options
            )


if __name__ == "__main__":
    with torch.device("meta"):
        size = sum(weight.nbytes for weight in build_large_model().parameters())
    model = [f"{SCRIPT}:build_large_model", f"--data={SCRIPT}:generate_tokens"]
    title = f"times the model's {size / 1e9:.2f} GB"
    if "export" in sys.argv:
        measure_peak_memory(f"export, {title}", "export", *model, unit=size)
    if "compress" in sys.argv:
        options = ["--speedup=1.5", "--epochs=3", "--length=8"]
        measure_peak_memory(f"compress, {title}", "compress", *model, *options, unit=size)
    if "data" in sys.argv:
        measure_data_scaling()

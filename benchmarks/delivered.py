"""Compare the requested speed-up with the measured one. Run this on an idle machine.

Training is minimal, so accuracy is not measured.
"""

import logging
import sys
import tempfile
import warnings
from pathlib import Path

import architectures
import judge

from compressor import compress
from exporters.errors import InputError
from exporters.resizing import resize_batch
from tests.support.cut_verification import randomize_defaults

CASES = [  # model, speed-up, batch, threads
    ("torchvision:resnet18", 3, 1, 1),
    ("torchvision:resnet18", 2, 16, 2),
    ("torchvision:mobilenet_v2", 2, 1, 1),
    ("torchvision:squeezenet1_1", 1.5, 16, 1),
    ("torchvision:regnet_y_400mf", 2, 1, 2),
    ("timm:repvgg_a0", 2.5, 1, 1),
    ("timm:deit_tiny_patch16_224", 2, 1, 2),
    ("patterns:UNet", 2, 16, 2),
    ("transformers:bert", 3, 1, 1),
    ("transformers:bert", 2, 16, 2),
    ("transformers:gpt2", 1.5, 16, 1),
    ("transformers:llama", 2, 1, 2),
]


def run_case(name, requested, batch_size, thread_count):
    model, example = architectures.build_architecture(name)
    data = example if isinstance(example, dict) else {"x": example}
    options = {"speedup": requested, "batch": batch_size, "threads": thread_count, "epochs": 8}
    prefix = f"| {name} | {batch_size} | {thread_count} | {requested}×"
    with tempfile.TemporaryDirectory() as directory:
        try:
            result = compress(randomize_defaults(model), data, val=data, out=directory, **options)
        except InputError as error:
            return f"{prefix} | {error} | |"
        files = [Path(directory, "dense.onnx"), result.path]
        inputs = resize_batch(result.model.example, batch_size).values()
        (speedup,) = judge.measure_speedups(files, inputs, thread_count, seconds=2)
    return f"{prefix} | {speedup:.2f}× | {speedup / requested:.2f} |"


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    print("| Model | Batch | Threads | Requested | Measured | Ratio |\n|---|---|---|---|---|---|")
    for index in map(int, sys.argv[1:] or range(len(CASES))):
        print(run_case(*CASES[index]), flush=True)

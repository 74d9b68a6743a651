"""Time each command and API call, with 4 s of training so that the overhead dominates.

python benchmarks/commands.py demo resnet50 bert-base

Commands are timed as whole processes. "Cold" has no latency table in the cache.
"""

import logging
import os
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import torch

import compressor
import exporters
from compressor.frontends.loader import load_model

DEMO = Path(__file__).parents[1] / "models/demo"
EXAMPLE_COUNT = 64
generator = np.random.default_rng(0)
MODELS = {
    "demo": (
        (f"{DEMO}/network.py:build", f"{DEMO}/weights.safetensors"),
        {"x": generator.random((EXAMPLE_COUNT, 1, 28, 28), np.float32)},
    ),
    "resnet50": (
        ("timm:resnet50.a1_in1k",),
        {"x": generator.random((EXAMPLE_COUNT, 3, 224, 224), np.float32)},
    ),
    "bert-base": (
        ("hf:google-bert/bert-base-uncased",),
        {
            "input_ids": generator.integers(1000, 9000, (EXAMPLE_COUNT, 64)),
            "attention_mask": np.ones((EXAMPLE_COUNT, 64), np.int64),
        },
    ),
}


def time_call(label, call, *arguments, **options):
    start = time.perf_counter()
    result = call(*arguments, **options)
    print(f"{label}: {time.perf_counter() - start:.1f} s", flush=True)
    return result


def time_command(label, *arguments):
    command = [sys.executable, "-m", "compressor", label.split(",")[0], *arguments]
    process = time_call(label, subprocess.run, command, capture_output=True, text=True)
    assert process.returncode in (0, 3), process.stderr


def time_model(source, arrays, directory):
    np.savez(directory / "data.npz", **arrays)
    np.savez(directory / "val.npz", **{name: x[:8] for name, x in arrays.items()})
    model = [
        source[0],
        *(f"--weights={path}" for path in source[1:]),
        f"--data={directory}/data.npz",
    ]
    job = [*model, f"--val={directory}/val.npz", "--speedup=2", "--time=4s", "--train-batch=4"]

    os.environ["XDG_CACHE_HOME"] = str(directory / "cache")
    time_command("inspect", *model)
    time_command("export, a model", *model, "-o", directory / "plain")
    time_command("compress, cold", *job, "-o", directory / "cold")
    time_command("train, cached", *job, "-o", directory / "run")
    time_command("cut", directory / "run")
    time_command("export, a run", directory / "run")
    time_command("bench", directory / "run/dense.onnx", directory / "run/model.onnx")
    time_command("latency, cached", *model, "-o", directory / "latency.json")

    module = load_model(*source)[0]
    example = tuple(torch.from_numpy(x[:2]) for x in arrays.values())
    options = {"val": f"{directory}/val.npz", "speedup": 2, "time": 4, "train_batch": 4}
    data = f"{directory}/data.npz"
    time_call(
        "compress(), cached", compressor.compress, module, data, out=directory / "api", **options
    )
    gated = time_call("attach_gates()", compressor.attach_gates, module, example, macs=0.5)
    small = time_call("cut()", compressor.cut, gated)
    time_call("export()", exporters.export, small, example, directory / "small.onnx")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    os.environ.setdefault("HF_HOME", str(Path.home() / ".cache/huggingface"))
    for name in sys.argv[1:] or MODELS:
        print(name)
        with tempfile.TemporaryDirectory() as directory:
            time_model(*MODELS[name], Path(directory))

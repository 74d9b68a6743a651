"""Long runs on CIFAR-10. DATA holds train.npz and test.npz, with uint8 `x` and labels `y`.

python benchmarks/long_runs.py DATA resnet56 WEIGHTS compress --macs 0.3 --time 400
python benchmarks/long_runs.py DATA transformer WEIGHTS pretrain --epochs 30
python benchmarks/long_runs.py DATA transformer WEIGHTS select --macs 0.1 --method scores
"""

import argparse
import json
import logging
import sys
import tempfile
import time
import warnings
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch import nn

from compressor import compress
from compressor.data.augmentation import flip_images, shift_images
from compressor.gates.gated import GatedNetwork
from compressor.gates.l0 import L0Gates
from compressor.search.context import SearchContext
from compressor.training.trainer import Trainer

sys.path.append(str(Path(__file__).parents[1] / "models"))

from reference_data import MEAN, STD
from resnet56 import ResNet56

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
PRETRAINING_BATCH_SIZE = 64


def create_cnn():
    layers = []
    for inputs, outputs, stride in ((3, 24, 2), (24, 48, 2), (48, 48, 2), (48, 96, 1)):
        convolution = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
        layers += [convolution, nn.BatchNorm2d(outputs), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(96, 10))


class Transformer(nn.Module):
    """Two pre-norm encoder layers over the 16 patches of an image."""

    def __init__(self, width=64):
        super().__init__()
        self.patches = nn.Conv2d(3, width, 8, stride=8)
        self.positions = nn.Parameter(0.02 * torch.randn(16, width))
        options = {"dropout": 0, "activation": "gelu", "batch_first": True, "norm_first": True}
        self.layers = nn.Sequential(
            *(nn.TransformerEncoderLayer(width, 4, 2 * width, **options) for _ in range(2))
        )
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, 10)

    def forward(self, x):
        tokens = self.patches(x).flatten(2).transpose(1, 2) + self.positions
        return self.head(self.norm(self.layers(tokens)).mean(1))


MODELS = {"resnet56": ResNet56, "cnn": create_cnn, "transformer": Transformer}


class UntrainedGates(L0Gates):
    """Their logits keep the order of the importance scores."""

    def compute_test_gates(self):
        return torch.ones_like(self.logits)


def skip_gate_training(context, analysis, constraint, *_):
    """Replaces `SearchContext.train_gates`, so that recovery gets the gates' budget."""
    return UntrainedGates(GatedNetwork(analysis), constraint, context.settings)


def load_split(directory, name):
    with np.load(directory / f"{name}.npz") as arrays:
        pixels, labels = torch.from_numpy(arrays["x"]), torch.from_numpy(arrays["y"])
    return ((pixels.permute(0, 3, 1, 2) / 255 - MEAN) / STD).contiguous(), labels.long()


def load_model(options):
    model = MODELS[options.model]()
    model.load_state_dict(model.state_dict() | load_file(options.weights))
    return model.eval()


@torch.no_grad()
def measure_accuracy(model, x, y):
    model = model.to(DEVICE).eval()
    logits = torch.cat([model(batch.to(DEVICE)).cpu() for batch in x.split(500)])
    return round(100 * float((logits.argmax(1) == y).float().mean()), 2)


def pretrain_model(options):
    """Train the dense model, and write it to the weights file."""
    x, y = (tensor.to(DEVICE) for tensor in load_split(options.data, "train"))
    model = MODELS[options.model]().to(DEVICE, memory_format=torch.channels_last)
    step_count = int(options.epochs * len(x) / PRETRAINING_BATCH_SIZE)
    rate = 2e-3 if options.model == "transformer" else 1e-2
    optimizer = torch.optim.AdamW(model.parameters(), rate, weight_decay=0.1, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, rate, step_count, pct_start=0.1)
    for _ in range(step_count):
        rows = torch.randint(len(x), [PRETRAINING_BATCH_SIZE], device=DEVICE)
        F.cross_entropy(model(shift_images(flip_images(x[rows]), 2)), y[rows]).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    save_file({k: v.contiguous() for k, v in model.state_dict().items()}, options.weights)
    return {"accuracy": measure_accuracy(model, *load_split(options.data, "test"))}


def run_compress(options, **extra_options):
    names = ("macs", "time", "epochs", "seed", "method", "train_batch")
    settings = {name: value for name in names if (value := getattr(options, name)) is not None}
    with tempfile.TemporaryDirectory() as directory:
        train = load_split(options.data, "train")
        return compress(load_model(options), train, out=directory, **settings | extra_options)


def compress_model(options):
    """Run all stages, and return the report's figures for the ONNX file."""
    start = time.perf_counter()
    report = run_compress(options, test=load_split(options.data, "test")).report
    return {
        "seconds": round(time.perf_counter() - start),
        "macs": report["model"]["macs"] / report["dense"]["macs"],
        "scores": report["scores"],
        "speedup": report["model"]["speedup"],
    }


def select_units(options):
    """Compare selection methods without factorization. Skips the export, and scores in torch."""
    method = "l0" if options.method == "scores" else options.method
    train, phases = Trainer.train, []

    def record_phase(trainer, *arguments, **keywords):
        train(trainer, *arguments, **keywords)
        phases.append({"steps": trainer.step_count, "seconds": round(trainer.budget.elapsed, 1)})

    with ExitStack() as stack:
        stack.enter_context(patch.object(Trainer, "train", record_phase))
        stack.enter_context(patch("compressor.pipeline.preparation.export_dense", return_value=0))
        stack.enter_context(
            patch("compressor.pipeline.preparation.measure_exact_speedup", return_value=None)
        )
        stack.enter_context(patch("compressor.pipeline.stages.deliver_model", return_value={}))
        if options.method == "scores":
            stack.enter_context(patch.object(SearchContext, "train_gates", skip_gate_training))
        model = run_compress(options, method=method, factorise=False).model
    accuracy = measure_accuracy(model, *load_split(options.data, "test"))
    return {"accuracy": accuracy, "totals after each phase": phases}


COMMANDS = {"compress": compress_model, "pretrain": pretrain_model, "select": select_units}


def parse_arguments(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("weights", type=Path)
    parser.add_argument("command", choices=COMMANDS)
    parser.add_argument("--method", default="l0", choices=["l0", "decore", "vid", "scores"])
    for name, kind in (("macs", float), ("time", float), ("epochs", float), ("train-batch", int)):
        parser.add_argument(f"--{name}", type=kind)
    parser.add_argument("--seed", type=int, default=0)
    return parser.parse_args(arguments)


def main():
    options = parse_arguments()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.manual_seed(options.seed)
    print(*sys.argv[2:], json.dumps(COMMANDS[options.command](options)), flush=True)


if __name__ == "__main__":
    main()

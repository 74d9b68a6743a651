"""Training throughput in examples per second, against a plain eager distillation loop.

python benchmarks/steps.py --device cuda resnet56 resnet50 distilbert

The weights and the data are random and in memory. The plain loop runs the teacher and the student
under autocast (bfloat16 on a GPU, else float32), with a KL and label loss and fused AdamW.
"""

import argparse
import copy
import itertools
import logging
import sys
import time
import warnings
from dataclasses import replace
from pathlib import Path

import torch
import torch.nn.functional as F

from compressor.analysis.units import Analysis
from compressor.core.job import Job
from compressor.core.measurement_cache import MeasurementCache
from compressor.core.memory import retain_freed_memory
from compressor.core.progress import ignore_progress
from compressor.core.settings import Settings
from compressor.cost import counts
from compressor.gates.base import BudgetConstraint
from compressor.gates.methods import create_gates
from compressor.pipeline.preparation import prepare_run
from compressor.pipeline.trainer_factory import choose_precision, create_trainer
from compressor.training.budget import TrainingBudget
from compressor.training.distributed import DistributedContext

sys.path.append(str(Path(__file__).parents[1] / "models"))


def create_resnet56(example_count):
    from resnet56 import ResNet56

    return ResNet56(), torch.randn(example_count, 3, 32, 32), 10


def create_resnet50(example_count):
    from torchvision.models import resnet50

    return resnet50(num_classes=10), torch.randn(example_count, 3, 224, 224), 10


def create_distilbert(example_count):
    from transformers import DistilBertConfig, DistilBertForSequenceClassification

    model = DistilBertForSequenceClassification(DistilBertConfig())
    return model, torch.randint(30000, (example_count, 64)), 2


WORKLOADS = {
    "resnet56": (create_resnet56, 128),
    "resnet50": (create_resnet50, 64),
    "distilbert": (create_distilbert, 64),
}


class ThroughputTimer:
    """Call it after each step. It times the steps from `warmup_steps` to `last_step`."""

    def __init__(self, options, batch_size):
        self.warmup_steps, self.last_step = options.warmup, options.warmup + options.steps
        self.example_count, self.device = options.steps * batch_size, options.device
        self.step_numbers, self.times = itertools.count(1), []

    def __call__(self, *_):
        if next(self.step_numbers) in (self.warmup_steps, self.last_step):
            if self.device == "cuda":
                torch.cuda.synchronize()
            self.times.append(time.perf_counter())

    @property
    def examples_per_second(self):
        return self.example_count / (self.times[1] - self.times[0])


def measure_plain_loop(model, x, y, batch_size, options):
    device, timer = options.device, ThroughputTimer(options, batch_size)
    layout = torch.channels_last if x.ndim == 4 and device == "cuda" else torch.contiguous_format
    teacher = copy.deepcopy(model).to(device, memory_format=layout).eval()
    student = copy.deepcopy(teacher).train()
    optimizer = torch.optim.AdamW(student.parameters(), 1e-4, fused=True)
    x, y = x.to(device), y.to(device)

    def compute_logits(network, inputs):
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
            output = network(inputs)
        return getattr(output, "logits", output).float()

    for _ in range(timer.last_step):
        rows = torch.randint(len(x), [batch_size], device=device)
        inputs = x[rows]
        with torch.no_grad():
            targets = (compute_logits(teacher, inputs) / 3).softmax(-1)
        logits = compute_logits(student, inputs)
        divergence = F.kl_div((logits / 3).log_softmax(-1), targets, reduction="batchmean")
        (9 * divergence + F.cross_entropy(logits, y[rows])).backward()
        optimizer.step()
        optimizer.zero_grad()
        timer()
    return timer.examples_per_second


def measure_trainer(prepared, precision, method, batch_size, options):
    """Time `Trainer.train` without the teacher's cache; `method` is None for recovery."""
    timer = ThroughputTimer(options, batch_size)
    settings = prepared.state.settings.replace(train_batch=batch_size, method=method or "l0")
    state = replace(prepared.state, settings=settings)
    trainer = create_trainer(state, prepared.task_data, precision, DistributedContext(), timer)
    trainer.budget = TrainingBudget(seconds=1, examples=timer.last_step * batch_size)
    trainer.objective.teacher.uses_cache = False
    analysis, gates = Analysis(state.network.copy()), None
    if method:
        cost = counts.count_macs(analysis)
        budget = BudgetConstraint(
            cost.evaluate_units, cost.total / 2, torch.randn(analysis.unit_count)
        )
        gates = create_gates(analysis, budget, settings)
    with retain_freed_memory():
        trainer.train(analysis.network, "Timing", until=1, gates=gates)
    return timer.examples_per_second


def run_workload(name, options):
    create_model, default_batch_size = WORKLOADS[name]
    batch_sizes = options.batch or [default_batch_size]
    model, x, class_count = create_model(4 * max(batch_sizes))
    y = torch.arange(len(x)) % class_count
    settings = Settings.from_options({"allow_chance": True, "train_batch": 8})
    prepared = prepare_run(
        Job(settings, model.eval(), (x, y), (x[:16], y[:16])), None, ignore_progress
    )
    precision = choose_precision(prepared.state, options.device, MeasurementCache())
    for batch_size in batch_sizes:
        plain = measure_plain_loop(model, x, y, batch_size, options)
        recovery = measure_trainer(prepared, precision, None, batch_size, options)
        cells = [f"plain {plain:.0f}/s", f"recovery {recovery:.0f}/s ({recovery / plain:.2f}x)"]
        for method in options.methods:
            gated = measure_trainer(prepared, precision, method, batch_size, options)
            cells.append(f"{method} step cost {recovery / gated:.2f}")
        print(name, f"batch {batch_size}", *cells, sep=" | ", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="+", choices=WORKLOADS)
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--batch", type=int, nargs="+")
    parser.add_argument("--methods", nargs="*", default=["l0", "decore", "vid"])
    parser.add_argument("--warmup", type=int, default=12, help="steps before timing")
    parser.add_argument("--steps", type=int, default=48, help="timed steps")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    for name in options.workloads:
        run_workload(name, options)


if __name__ == "__main__":
    main()

"""The short ResNet-56 studies of docs/methods.md. Prints one row for each variant.

python benchmarks/methods.py selection
python benchmarks/methods.py recovery --only vid-1000
"""

import argparse
import logging
import statistics
import tempfile
import warnings
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from unittest.mock import patch

import torch
from workloads import cifar_test, cifar_train, load_resnet56

from compressor import compress
from compressor.gates.gated import GatedNetwork
from compressor.gates.l0 import L0Gates
from compressor.gates.methods import METHODS
from compressor.search import context


class BypassedGates(L0Gates):
    """Only the weights train in the gate phase, so the logits keep their initial order."""

    def __call__(self, inputs, recorded_values=None):
        return self.gated_network.analysis.network.run(inputs, {}, recorded_values)

    def step(self, progress):
        pass

    def compute_test_gates(self):
        return torch.ones_like(self.logits)


@contextmanager
def select_units_by(rule):
    """Rank units by "scores", "magnitude" or "random"; the refit and recovery are unchanged."""
    estimate_importance = context.estimate_importance

    def replace_scores(analysis, *arguments):
        importance = estimate_importance(analysis, *arguments)
        with torch.no_grad():
            gated = GatedNetwork(analysis)
            magnitudes = gated.sum_gated_weights(lambda w: w.square() / w.square().sum())
        alternatives = {"random": torch.rand_like(magnitudes), "magnitude": magnitudes}
        return replace(importance, scores=alternatives.get(rule, importance.scores))

    with (
        patch.dict(METHODS, l0=BypassedGates),
        patch.object(context, "estimate_importance", replace_scores),
    ):
        yield


def list_selection_variants():
    common = {"train": cifar_train(), "macs": 0.25, "time": 60}
    learned = {method: common | {"method": method} for method in METHODS}
    return learned | {rule: common | {"rule": rule} for rule in ("scores", "magnitude", "random")}


def list_recovery_variants():
    common = {"macs": 0.5, "time": 45, "factorise": False}
    return {
        f"{distill}-{10 * per_class}": common
        | {"train": cifar_train(per_class), "distill": distill}
        for per_class in (1000, 500, 100)
        for distill in ("none", "logits", "mse", "vid")
    }


def measure_accuracy(rule=None, **options):
    with tempfile.TemporaryDirectory() as out, select_units_by(rule) if rule else nullcontext():
        report = compress(load_resnet56(), test=cifar_test(), out=out, **options).report
    return report["scores"]["test"]["value"]


def main():
    studies = {"selection": list_selection_variants, "recovery": list_recovery_variants}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=studies)
    parser.add_argument("--only", nargs="+", help="the variants to run")
    parser.add_argument("--seeds", type=int, default=1, help="the number of seeds")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    for name, variant in studies[options.study]().items():
        if not options.only or name in options.only:
            values = [measure_accuracy(seed=seed, **variant) for seed in range(options.seeds)]
            print(name, f"{statistics.mean(values):.2f}", values, sep=" | ", flush=True)


if __name__ == "__main__":
    main()

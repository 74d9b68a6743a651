"""Disable one component at a time, at a fixed speed-up and budget, and score the validation data.

python benchmarks/ablation.py imagenette-resnet18 --speedup 5 --seconds 60
"""

import argparse
import logging
import math
import tempfile
import warnings
from contextlib import nullcontext
from unittest.mock import patch

import torch
from versus import WORKLOADS

from compressor import InputError, compress
from compressor.cost.profiler import LatencyProfiler
from compressor.cost.projection import BlockSizes, compute_keep_margins
from compressor.gates.gated import restrict_gates
from compressor.search import context
from compressor.transforms.cut import cut_network


def compute_random_margins(analysis, cost, scores, *arguments):
    return compute_keep_margins(analysis, cost, scores[torch.randperm(len(scores))], *arguments)


def create_plain_cutter(analysis, is_open, moments, device):
    """Replaces `create_refitter`."""
    return lambda z: cut_network(analysis, restrict_gates(z, is_open))


ABLATIONS = {  # options for `compress`, or a patch
    "nothing": {},
    "features": {"distill": "logits"},
    "factorising": {"factorise": False},
    "scores": patch.object(context, "compute_keep_margins", compute_random_margins),
    "repricing": patch("compressor.cost.projection.MARGINAL_COST_ITERATIONS", 1),
    "healing": patch("compressor.training.importance.REFERENCE_USES", math.inf),
    "pace": patch.object(context, "GATED_RATE_MULTIPLIER", 1),
    "refit": patch.object(context, "create_refitter", create_plain_cutter),
    "branches": patch("compressor.analysis.units.find_branches", return_value=[]),
    "blocks": patch.object(LatencyProfiler, "get_block_sizes", return_value=BlockSizes()),
    "teacher-cache": patch("compressor.pipeline.trainer_factory.MIN_CACHED_TEACHER_MACS", math.inf),
}


def run_ablation(workload, ablation, options):
    """Return the report of a run with `ablation` applied."""
    if isinstance(ablation, dict):
        options, ablation = options | ablation, nullcontext()
    with ablation, tempfile.TemporaryDirectory() as directory:
        return compress(
            workload.load_model(), workload.load_train(), out=directory, **options
        ).report


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("--speedup", type=float, required=True)
    parser.add_argument("--seconds", type=int, default=60)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", nargs="+", choices=ABLATIONS, default=ABLATIONS)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    options = {"speedup": arguments.speedup, "time": arguments.seconds, "seed": arguments.seed}
    for name in arguments.only:
        try:
            report = run_ablation(WORKLOADS[arguments.workload], ABLATIONS[name], options)
        except InputError as error:
            print(f"| {name} | {error} | |", flush=True)
            continue
        speedup, score = report["model"]["speedup"], report["scores"]["val"]["value"]
        print(f"| {name} | {speedup:.2f}× | {score:.2f} |", flush=True)


if __name__ == "__main__":
    main()

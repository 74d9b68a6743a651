"""Run Torch-Pruning (the peer) and gatecut, and plot accuracy against measured speed-up.

python benchmarks/versus.py imagenette-resnet18 DATA_DIRECTORY

Finished points are kept in `--out`, so a run can be continued, or shared between cores.
"""

import argparse
import json
import logging
import os
import re
import warnings
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import judge
import numpy as np
import peer
import torch
import workloads
from matplotlib.figure import Figure
from stock_int8 import quantize_with_stock_settings

from compressor import compress


@dataclass(frozen=True)
class Workload:
    load_model: Callable
    load_train: Callable
    load_test: Callable
    example: dict
    peer_settings: list
    """The peer's pruning ratios, each with whether it is global."""
    speedup_factor: float = 2
    """gatecut's goal, as a multiple of the peer's measured speed-up."""
    block_size: int = 16
    load_peer_model: Callable | None = None


WORKLOADS = {
    "imagenette-resnet18": Workload(
        workloads.load_resnet18,
        workloads.load_imagenette_train,
        workloads.load_imagenette_test,
        {"x": torch.rand(1, 3, 160, 160)},
        [(0.25, False), (0.375, True), (0.5, True)],
    ),
    "cifar-resnet56": Workload(
        workloads.load_resnet56,
        workloads.cifar_train,
        workloads.cifar_test,
        {"x": torch.rand(1, 3, 32, 32)},
        [(0.15, True), (0.3, True), (0.5, False)],
        block_size=8,
        load_peer_model=lambda: workloads.load_resnet56(workloads.ProjectingBlock),
    ),
    "sst2-distilbert": Workload(
        workloads.load_distilbert,
        workloads.load_sst2_train,
        workloads.load_sst2_test,
        {name: torch.ones(1, 64, dtype=torch.long) for name in ("input_ids", "attention_mask")},
        [(0.75, False), (0.9, False)],
        speedup_factor=1.5,
    ),
}


def get_or_measure_point(workload, directory, name, create_file, **fields):
    """Return the stored result `name`, or measure the file that `create_file` returns."""
    record_path, dense_path = directory / f"{name}.json", directory / "dense.onnx"
    if not record_path.exists():
        path = create_file()
        (speedup,) = judge.measure_speedups([dense_path, path], workload.example.values())
        point = {"speedup": speedup, "accuracy": judge.measure_accuracy(path, workload.load_test())}
        record_path.write_text(json.dumps(fields | point))
    print(name, point := json.loads(record_path.read_text()), flush=True)
    return point


def run_peer(workload, directory, index, seed, options):
    ratio, is_global = workload.peer_settings[index]
    name = f"peer-{index}-seed{seed}-{options.seconds}s"
    path, fields = directory / f"{name}.onnx", {"seconds": options.seconds}

    def prune():
        model = (workload.load_peer_model or workload.load_model)()
        settings = {
            "ratio": ratio,
            "is_global": is_global,
            "block_size": workload.block_size,
            "seed": seed,
        }
        peer.prune_and_fine_tune(
            model, workload.load_train(), workload.example, path, **settings, **fields
        )
        return path

    point = get_or_measure_point(workload, directory, name, prune, tool="Torch-Pruning", **fields)
    if options.int8:
        quantize = partial(
            quantize_with_stock_settings, path, workload.load_train(), workload.example
        )
        get_or_measure_point(
            workload, directory, f"{name}-int8", quantize, tool="Torch-Pruning, INT8", **fields
        )
    return point


def run_gatecut(workload, directory, index, seed, options):
    """The speed goal of every seed is derived from the peer's result with seed 0."""
    factor = options.lead or workload.speedup_factor
    requested = factor * run_peer(workload, directory, index, 0, options)["speedup"]
    name = f"gatecut-{index}-seed{seed}-{options.seconds}s-{factor:g}x"
    settings = {"speedup": requested, "time": options.seconds, "seed": seed, "int8": options.int8}
    fields = {"seconds": options.seconds, "asked": requested}

    def prune():
        run = compress(
            workload.load_model(),
            workload.load_train(),
            out=directory / name,
            overwrite=True,
            **settings,
        )
        return run.path.with_stem("model-float32") if run.report["int8"] else run.path

    get_or_measure_point(workload, directory, name, prune, tool="gatecut", **fields)
    if options.int8:
        quantize = partial(Path, directory, name, "model.onnx")
        get_or_measure_point(
            workload, directory, f"{name}-int8", quantize, tool="gatecut, INT8", **fields
        )


def run_onnxsim(workload, directory, sparsity):
    arguments = (directory / "dense.onnx", workload.load_train(), workload.example, sparsity)
    prune = partial(peer.prune_with_onnxsim, *arguments)
    get_or_measure_point(
        workload, directory, f"onnxsim-{sparsity:g}", prune, tool="onnxsim", seconds=0
    )


def plot_curves(directory, seconds):
    points = {path.stem: json.loads(path.read_text()) for path in directory.glob("*.json")}
    figure = Figure((4, 3), layout="constrained")
    axes = figure.subplots()
    for tool, color in (("gatecut", "#2f7de1"), ("Torch-Pruning", "#9aa3ad")):
        tool_points = {
            name: p for name, p in points.items() if (p["tool"], p["seconds"]) == (tool, seconds)
        }
        by_point = defaultdict(list)  # averaged over the seeds
        for name, p in tool_points.items():
            by_point[re.sub(r"seed\d+", "", name)].append((p["speedup"], p["accuracy"]))
        pairs = sorted(np.mean(seeds, axis=0).tolist() for seeds in by_point.values())
        axes.plot([x for x, _ in pairs], [y for _, y in pairs], "o-", color=color, label=tool)
    axes.set(title=directory.name, xlabel="Measured speed-up", ylabel="Accuracy, %")
    axes.legend(frameon=False)
    figure.savefig(directory / "curve.svg", metadata={"Date": None})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("data", help="the directory with imagenette, cifar10 and sst2")
    parser.add_argument("--out", type=Path, default=Path("versus"))
    parser.add_argument("--points", type=int, nargs="*", help="indices of the peer's settings")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--seconds", type=int, default=300, help="each tool's training budget")
    parser.add_argument("--lead", type=float, help="multiple of the peer's speed; 0 skips gatecut")
    parser.add_argument("--int8", action="store_true", help="also quantize both tools' files")
    parser.add_argument("--onnxsim", type=float, nargs="+", default=[], help="sparsities to run")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    os.environ["GATECUT_DATA"] = options.data
    torch.set_num_threads(1)

    workload, directory = WORKLOADS[options.workload], options.out / options.workload
    directory.mkdir(parents=True, exist_ok=True)
    if not (directory / "dense.onnx").exists():
        judge.export_with_stock_settings(
            workload.load_model(), workload.example, directory / "dense.onnx"
        )
    for sparsity in options.onnxsim:
        run_onnxsim(workload, directory, sparsity)
    run_point = run_peer if options.lead == 0 else run_gatecut
    for seed in options.seeds:
        for index in (
            range(len(workload.peer_settings)) if options.points is None else options.points
        ):
            run_point(workload, directory, index, seed, options)
    plot_curves(directory, options.seconds)


if __name__ == "__main__":
    main()

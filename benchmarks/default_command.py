"""The default command against onnxruntime's own INT8, timed and scored by independent code.

python benchmarks/default_command.py imagenette-resnet18 DATA_DIRECTORY

Half of the scoring set is `--val`, and the other half is test data that no tool sees.
"""

import argparse
import json
import logging
import os
import time
import warnings
from pathlib import Path

import judge
import torch
import workloads
from stock_int8 import has_vnni, quantize_with_stock_settings
from torch.utils.data import Subset
from versus import WORKLOADS

from compressor import compress

MAX_BASELINE_DROP = 1.0


def load_scoring_sets(name):
    """Return the validation and the test examples."""
    if name == "sst2-distilbert":
        return workloads.load_sst2("dev"), workloads.load_sst2("test")
    examples = WORKLOADS[name].load_test()
    return tuple(Subset(examples, range(start, len(examples), 2)) for start in (0, 1))


def prepare_baselines(workload, test, directory):
    """Write the stock float32 and INT8 files once, and return their test accuracies."""
    record_path, dense_path = directory / "baselines.json", directory / "dense.onnx"
    if not record_path.exists():
        judge.export_with_stock_settings(workload.load_model(), workload.example, dense_path)
        int8_path = quantize_with_stock_settings(
            dense_path, workload.load_train(), workload.example
        )
        accuracies = [judge.measure_accuracy(path, test) for path in (dense_path, int8_path)]
        record_path.write_text(json.dumps(accuracies))
    return json.loads(record_path.read_text())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("data", help="the directory with imagenette, cifar10 and sst2")
    parser.add_argument("--out", type=Path, default=Path("versus"))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--seconds", type=int, default=300)
    parser.add_argument("--no-val", action="store_true", help="validate on a training slice")
    parser.add_argument("--options", type=json.loads, default={}, help="for compress, as JSON")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    os.environ["GATECUT_DATA"] = arguments.data
    torch.set_num_threads(1)

    workload, directory = WORKLOADS[arguments.workload], arguments.out / arguments.workload
    directory.mkdir(parents=True, exist_ok=True)
    val, test = load_scoring_sets(arguments.workload)
    dense_accuracy, stock_accuracy = prepare_baselines(workload, test, directory)
    for seed in arguments.seeds:
        start = time.perf_counter()
        result = compress(
            workload.load_model(),
            workload.load_train(),
            val=None if arguments.no_val else val,
            time=arguments.seconds,
            seed=seed,
            out=directory / f"default-seed{seed}-{arguments.seconds}s{'-slice' * arguments.no_val}",
            overwrite=True,
            **arguments.options,
        )
        seconds = time.perf_counter() - start
        paths = [directory / "dense.onnx", directory / "dense-int8.onnx", result.path]
        stock_speedup, speedup = judge.measure_speedups(paths, workload.example.values())
        is_stock_usable = stock_speedup > 1 and dense_accuracy - stock_accuracy <= MAX_BASELINE_DROP
        print(
            f"| {arguments.workload} | seed {seed} | {dense_accuracy:.2f} "
            f"| {stock_speedup:.2f}×, {stock_accuracy:.2f} "
            f"| {speedup:.2f}×, {judge.measure_accuracy(result.path, test):.2f} "
            f"| {speedup / (stock_speedup if is_stock_usable else 1):.2f} "
            f"| {seconds:.0f} s | VNNI: {has_vnni()} |",
            flush=True,
        )


if __name__ == "__main__":
    main()

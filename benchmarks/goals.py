"""Run `gatecut compress` on a workload, and time the files with code independent of gatecut.

python benchmarks/goals.py resnet18 --speedup 2 --time 300s
"""

import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import judge
import torch

BENCHMARK_DIRECTORY = Path(__file__).parent
FACTORIES, DEMO = f"{BENCHMARK_DIRECTORY}/workloads.py", f"{BENCHMARK_DIRECTORY.parent}/models/demo"
WORKLOADS = {
    "demo": [
        *(f"{DEMO}/network.py:build", f"--weights={DEMO}/weights.safetensors"),
        *(f"--data={DEMO}/recipe.py:full_train", f"--test={DEMO}/recipe.py:full_test"),
    ],
    "resnet18": [
        f"{FACTORIES}:load_resnet18",
        f"--data={FACTORIES}:load_imagenette_train",
        f"--test={FACTORIES}:load_imagenette_test",
    ],
    "distilbert": [
        f"{FACTORIES}:load_distilbert",
        f"--data={FACTORIES}:load_sst2_train",
        f"--test={FACTORIES}:load_sst2_test",
    ],
}


def main(workload, *options):
    with tempfile.TemporaryDirectory() as directory:
        command = [sys.executable, "-m", "compressor", "compress", *WORKLOADS[workload]]
        start = time.perf_counter()
        process = subprocess.run(
            [*command, *options, "--json", "-o", directory], stdout=subprocess.PIPE
        )
        seconds = time.perf_counter() - start
        report = json.loads(process.stdout)
        dtype = torch.long if workload == "distilbert" else torch.float
        inputs = [torch.ones(shape, dtype=dtype) for shape in report["timed_at"].values()]
        (speedup,) = judge.measure_speedups(
            [Path(directory, f"{n}.onnx") for n in ("dense", "model")], inputs
        )
    print(json.dumps(report), file=sys.stderr)
    test = report["scores"]["test"]
    gigabytes = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024 / 1e9
    print(
        f"| {workload} | `{' '.join(options)}` | {report['goal']['reached']:.3f} | {speedup:.2f}× "
        f"| {test['dense']:.2f} → {test['value']:.2f} | {seconds:.0f} s | {gigabytes:.1f} GB |"
    )


if __name__ == "__main__":
    main(*sys.argv[1:])

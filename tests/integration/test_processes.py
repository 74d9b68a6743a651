"""Two processes under torchrun."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.project import run_for_report

METHODS = ("l0", "decore", "vid")
SCRIPT = f"""
import json, os, time, types
from pathlib import Path
import compressor, exporters.latency
from compressor.training.objective import Objective

exporters.latency.time = types.SimpleNamespace(perf_counter=lambda: 100 * time.perf_counter())
DATA = "large.npz"
compute_loss, batch_sums, results = Objective.compute_training_loss, [], {{}}

def record_batch(objective, model, batch):
    batch_sums.append(float(batch[0]["input"].sum()))
    return compute_loss(objective, model, batch)

Objective.compute_training_loss = record_batch
for method in {METHODS}:
    result = compressor.compress(
        "net.py:mlp", DATA, test=DATA, macs=0.25, epochs=3, method=method, out=method
    )
    weights = [w.tolist() for w in result.model.parameters()]
    results[method] = weights, result.report["scores"]["test"]["value"]
Path(f"rank{{os.environ['RANK']}}.json").write_text(json.dumps([results, batch_sums]))
"""


@pytest.mark.usefixtures("project")
def test_ranks_return_equal_models_with_single_process_accuracy():
    Path("job.py").write_text(SCRIPT)
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    subprocess.run([*launch, "--local-addr=127.0.0.1", "job.py"], check=True, timeout=300)
    (leader_results, leader_batches), (worker_results, worker_batches) = (
        json.loads(Path(f"rank{i}.json").read_text()) for i in "01"
    )
    assert leader_results == worker_results
    assert len(worker_batches) > len(leader_batches) / 2
    assert not set(leader_batches) & set(worker_batches)
    for method in METHODS:
        single_process_report = run_for_report(
            "compress net.py:mlp --data large.npz --test large.npz --macs 0.25 --epochs 3 "
            f"--method {method} --overwrite"
        )
        assert leader_results[method][1] == pytest.approx(
            single_process_report["scores"]["test"]["value"], abs=1.5
        )

"""Score the default accuracy goal on unseen data, and compare it with a sweep of speed goals.

python benchmarks/promise.py fashion held-out slice sweep
"""

import logging
import sys
import tempfile
import warnings

import torch
import torch.nn.functional as F
import workloads
from torch.utils.data import DataLoader, TensorDataset

from compressor import compress
from compressor.frontends.loader import load_model

SEED_COUNT = 5
VALIDATION_SIZE = 5000


def load_fashion_workload():
    import recipe

    demo = workloads.MODELS / "demo"
    model, _ = load_model(f"{demo}/network.py:build", demo / "weights.safetensors")
    return model, recipe.full_train(), recipe.full_test(), 30, (2.5, 3.2, 4, 5, 6.3)


def load_digits_workload():
    import mnist
    import reference_data

    torch.manual_seed(0)
    model, train = mnist.four_convolutions(), reference_data.load_mnist("train")
    optimizer = torch.optim.Adam(model.parameters())
    for x, y in DataLoader(train, 64, shuffle=True):
        optimizer.zero_grad()
        F.nll_loss(model(x).clamp_min(1e-9).log(), y).backward()
        optimizer.step()
    return model, train, reference_data.mnist_test(), 15, (2,)  # 2.5 is out of reach


def main(workload, *study_names):
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    loaders = {"fashion": load_fashion_workload, "digits": load_digits_workload}
    model, train, unseen, seconds, speedups = loaders[workload]()
    order = torch.randperm(len(unseen), generator=torch.Generator().manual_seed(0))
    val, test = (TensorDataset(*unseen[rows]) for rows in order.split(VALIDATION_SIZE))
    studies = {
        "held-out": [{"val": val, "seed": seed} for seed in range(SEED_COUNT)],
        "slice": [{"seed": seed} for seed in range(SEED_COUNT)],
        "sweep": [{"val": val, "speedup": speedup} for speedup in speedups],
    }
    for study, options in [(name, each) for name in study_names for each in studies[name]]:
        with tempfile.TemporaryDirectory() as directory:
            report = compress(
                model, train, test=test, time=seconds, out=directory, **options
            ).report
        scores, speedup = report["scores"], report["model"]["speedup"]
        print(
            f"{study} | {speedup:.2f}× | bound {scores['val']['drop_bound']:.2f} "
            f"| test loss {scores['test']['drop']:.2f} | met {report['goal']['met']}",
            flush=True,
        )


if __name__ == "__main__":
    main(*sys.argv[1:])

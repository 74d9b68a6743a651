"""Verify cuts of the gallery, or of a random sample of other architectures, and print a table.

python benchmarks/gallery.py > table.md
python benchmarks/gallery.py --draw 1
python benchmarks/gallery.py timm:ghostnet_100
"""

import argparse
import itertools
import logging
import sys
import tempfile
import traceback
import warnings
from pathlib import Path

import architectures
import pytest
import torch

from compressor import compress
from exporters.capture import capture_model
from exporters.errors import InputError, summarize_error
from tests.support.cut_verification import verify_surgery

MAX_PARAMETERS = 100e6
SAMPLE_SIZES = {"transformers": 16, "timm": 24}


def is_eligible(name):
    """Return whether `name` is outside the gallery, below MAX_PARAMETERS, and exportable."""
    try:
        with torch.device("meta"):
            size = sum(p.numel() for p in architectures.build_architecture(name)[0].parameters())
        return (
            name not in architectures.GALLERY
            and size < MAX_PARAMETERS
            and capture_model(*architectures.build_architecture(name))
        )
    except Exception:
        return False


def sample_architectures(seed, libraries):
    for library, candidates in architectures.shuffle_candidates(seed).items():
        if library in libraries:
            yield from itertools.islice(filter(is_eligible, candidates), SAMPLE_SIZES[library])


def run_architecture(name, mac_fraction, method):
    try:
        with tempfile.TemporaryDirectory() as directory:
            model, example = architectures.build_architecture(name)
            result = verify_surgery(model, example, mac_fraction, Path(directory))
            reached = result.mac_fraction
            if method:
                data = example if isinstance(example, dict) else {"x": example}
                options = {
                    "macs": mac_fraction,
                    "method": method,
                    "epochs": 3,
                    "out": Path(directory, "run"),
                }
                run = compress(model, data, val=data, **options)
                reached = run.report["goal"]["reached"]
    except (Exception, pytest.fail.Exception) as error:
        traceback.print_exc()
        outcome = "refused" if isinstance(error, InputError) else "FAILED"
        return f"| {name} | {outcome} | {summarize_error(error)} | | | |"
    print(name, sorted(result.frozen_reasons), file=sys.stderr)
    missed = "" if reached <= mac_fraction * (1 + 1e-9) else " (missed)"
    kept, kinds = f"{reached:.3f}{missed}", ", ".join(sorted(result.removed_kinds))
    dynamic = "yes" if result.has_dynamic_size else ""
    cells = [name, kept, kinds, dynamic, f"{result.max_error:.0e}", f"{result.seconds:.1f}"]
    return f"| {' | '.join(cells)} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=architectures.GALLERY)
    parser.add_argument(
        "--draw",
        type=int,
        metavar="SEED",
        help="sample 40 other architectures and cut them to half their MACs",
    )
    parser.add_argument(
        "--libraries", nargs="+", default=SAMPLE_SIZES, help="libraries to sample from"
    )
    parser.add_argument("--quick", action="store_true", help="random gates only, no learning run")
    parser.add_argument("--method", default="l0", help="gate method of the learning run")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    names, mac_fraction = (
        (options.names, 0.25)
        if options.draw is None
        else (sample_architectures(options.draw, options.libraries), 0.5)
    )
    print("| Model | MACs kept | Kinds cut | Dynamic size | Worst error | Analysis + surgery, s |")
    print("|---|---|---|---|---|---|")
    for name in names:
        print(
            run_architecture(name, mac_fraction, None if options.quick else options.method),
            flush=True,
        )


if __name__ == "__main__":
    main()

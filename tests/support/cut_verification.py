"""Cut a model with random gates, and verify that gated = cut = ONNX = model.pt2."""

import subprocess
import sys
import time
from dataclasses import dataclass

import pytest
import torch

from compressor.analysis.units import Analysis
from compressor.cost.counts import count_macs
from compressor.cost.projection import BlockSizes, project_onto_budget
from compressor.gates.gated import GatedNetwork
from compressor.graph.lowering import lower_program
from compressor.transforms.cut import check_cut, cut_network
from exporters.capture import capture_model
from exporters.convert import convert_to_onnx
from exporters.errors import CheckFailed
from exporters.files import save_temporarily
from exporters.parity import require_equal
from exporters.resizing import list_shape_variations
from exporters.simplify import simplify_model
from exporters.verified import verify_onnx_file

RELOAD_SCRIPT = """
import sys, torch
from torch.utils._pytree import tree_leaves
model = torch.export.load(sys.argv[1]).module()
torch.set_grad_enabled(False)
for inputs, expected in torch.load(sys.argv[2]):
    for a, b in zip(tree_leaves(model(*inputs)), tree_leaves(expected), strict=True):
        assert (a - b).abs().max() <= 1e-4 * b.abs().max()
assert not {"compressor", "exporters", "timm", "transformers", "tests"} & set(sys.modules)
"""


@dataclass(frozen=True)
class SurgeryResult:
    mac_fraction: float
    removed_kinds: set[str]
    has_dynamic_size: bool
    max_error: float
    seconds: float
    """The duration of the analysis and the cut."""
    frozen_reasons: set[str]


@torch.no_grad()
def randomize_defaults(model):
    """Randomize norms, biases and zero weights, whose default values can hide a wrong cut."""
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point() and tensor.ndim > 1 and not tensor.any():
            tensor.normal_(0, 0.02)
        elif tensor.is_floating_point() and tensor.ndim == 1:
            if name.endswith(("running_var", "weight", "gamma")):
                tensor.uniform_(0.6, 1.0)
            elif name.endswith(("running_mean", "bias")):
                tensor.normal_(0, 0.1)
    return model


def sample_gates(analysis, mac_fraction):
    """Return closed, fractional and open gates within `mac_fraction`, closing every unit kind."""
    priorities = torch.rand(analysis.unit_count)
    closable = {f.kind: f for f in analysis.families if len(f.units) > 1 or f.kind == "branch"}
    for family in closable.values():
        priorities[family.units[0]] = -1
    cost = count_macs(analysis)
    is_open = project_onto_budget(
        analysis, cost, priorities, mac_fraction * cost.total, BlockSizes()
    )
    is_open &= priorities >= 0
    for family in analysis.families:
        if family.kind != "branch" and not is_open[family.units].any():
            is_open[family.units[-1]] = True
    return is_open * (0.5 + torch.rand(analysis.unit_count)).clamp(max=1)


def verify_surgery(model, example, mac_fraction, output_directory=None):
    """Raise if any comparison fails. With `output_directory`, reload model.pt2 in a subprocess."""
    program = capture_model(randomize_defaults(model), example)
    cases = list_shape_variations(program.example, program.dynamic_axes)
    network = lower_program(program)
    start = time.perf_counter()
    analysis = Analysis(network)
    seconds = time.perf_counter() - start
    z = sample_gates(analysis, mac_fraction)
    start = time.perf_counter()
    pruned = cut_network(analysis, z)
    seconds += time.perf_counter() - start

    with torch.no_grad():
        opened = GatedNetwork(analysis)(cases[-1], torch.ones(analysis.unit_count))
    errors = [require_equal(program.compute_reference_outputs(cases[-1]), opened, "model = gated")]
    errors += [check_cut(analysis, z, pruned, inputs) for inputs in cases]
    with pytest.raises(CheckFailed):  # the output must be sensitive to the gates
        check_cut(analysis, z.ceil(), pruned, cases[0])
    recaptured = pruned.export_program()
    assert recaptured.dynamic_axes == program.dynamic_axes
    with save_temporarily(simplify_model(convert_to_onnx(recaptured))) as path:
        errors.append(verify_onnx_file(recaptured, path))
    if output_directory:
        torch.export.save(recaptured.exported, output_directory / "model.pt2")
        with torch.no_grad():
            torch.save(
                [(list(x.values()), pruned(**x)) for x in cases], output_directory / "cases.pt"
            )
        command = [
            sys.executable,
            "-I",
            "-c",
            RELOAD_SCRIPT,
            output_directory / "model.pt2",
            output_directory / "cases.pt",
        ]
        reloaded = subprocess.run(command, capture_output=True, text=True)
        assert reloaded.returncode == 0, reloaded.stderr[-300:]
    return SurgeryResult(
        mac_fraction=count_macs(Analysis(pruned)).total / count_macs(analysis).total,
        removed_kinds={f.kind for f in analysis.families if (z[f.units] == 0).any()},
        has_dynamic_size=len(cases) > 2,
        max_error=max(errors),
        seconds=seconds,
        frozen_reasons=set(analysis.list_frozen_layers().values()),
    )

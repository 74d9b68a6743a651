import pytest
import torch

from compressor.analysis.reasons import FrozenCause
from compressor.analysis.rule_context import RULES
from compressor.analysis.rules.layers import propagate_convolution
from compressor.analysis.units import Analysis
from compressor.cost.counts import count_macs
from compressor.transforms.cut import check_cut, cut_network
from tests.support import blocks
from tests.support.small_networks import analyze_module


def test_operator_without_rule_freezes_only_its_operands():
    analysis = analyze_module(*blocks.assemble_model(["no rule"]))
    reason = analysis.list_frozen_reasons()["1.a"]
    assert reason.cause is FrozenCause.UNSUPPORTED_OPERATOR
    assert reason.description == "no rule for aten.sort.default"
    assert {"0", "1.b"} <= {family.name for family in analysis.families}


def raise_after_declarations(op):
    propagate_convolution(op)
    raise IndexError("list index out of range")


@pytest.mark.parametrize("rule", [raise_after_declarations, lambda op: op.input_layout[:2]])
def test_faulty_rule_freezes_its_operands_and_keeps_its_macs(rule, monkeypatch):
    intact = analyze_module(*blocks.assemble_model(["1-D"], ["addmm"]))
    monkeypatch.setitem(RULES, "conv1d", rule)
    analysis = Analysis(intact.network)
    reason = analysis.list_frozen_reasons()["0"]
    assert reason.cause is FrozenCause.RULE_ERROR
    assert "aten.conv1d" in reason.description
    assert len(analysis.trace.consumers) == len(intact.trace.consumers) - 1
    assert count_macs(analysis).total == count_macs(intact).total
    z = (torch.arange(analysis.unit_count) % 2).float()
    assert check_cut(analysis, z, cut_network(analysis, z), analysis.network.example) < 1e-5


@pytest.mark.parametrize("name", blocks.VARIANTS)
def test_rule_leaves_the_layers_around_its_operator_prunable(name):
    model, example, block_name = blocks.assemble_single_block_model(name)
    frozen = analyze_module(model, example).list_frozen_layers()
    assert {layer for layer in frozen if layer.startswith(f"{block_name}.")} <= {"1.flow"}

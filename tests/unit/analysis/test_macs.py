"""Compare MAC counts with FlopCounterMode or, where that has no formula, with arithmetic."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from compressor.analysis.macs import profile_network
from compressor.analysis.rule_context import RULES
from compressor.analysis.units import Analysis
from compressor.cost.counts import count_macs
from compressor.graph.network import Network
from tests.support import blocks
from tests.support.functional_module import FunctionalModule
from tests.support.small_networks import analyze_module

aten = torch.ops.aten


def measure_macs(model, example):
    """Disable the fused kernels, in which FlopCounterMode sees no product."""
    with (
        torch.backends.mkldnn.flags(enabled=False, allow_tf32=None),
        sdpa_kernel(SDPBackend.MATH),
        FlopCounterMode(display=False) as counter,
    ):
        model(example)
    return counter.get_total_flops() // 2


def count_graph_macs(function, *shapes):
    """Count a graph of the ATen operators that `function` calls, on inputs of `shapes`."""
    graph = torch.fx.Graph()
    tracer = torch.fx.proxy.GraphAppendingTracer(graph)
    example = {f"x{i}": torch.randn(shape) for i, shape in enumerate(shapes)}
    inputs = [torch.fx.Proxy(graph.placeholder(name), tracer) for name in example]
    graph.output(function(*inputs).node)
    _, terms = profile_network(Network(graph, {}, example, {}))
    return sum(term.macs for node_terms in terms.values() for term in node_terms)


@pytest.mark.parametrize(
    ("image", "tokens"),
    [
        (["depthwise", "transposed", "transposed, two groups", "1-D", "3-D", "grid sample"], []),
        ([], ["fused attention", "grouped rotary attention", "heads in the batch", "addmm"]),
        ([], ["lstm", "gru", "lstm projection", "gru cell", "lstm cell", "rnn cell"]),
        ([], ["einsum, implicit output", "einsum, two summed labels", "einsum, three operands"]),
        ([], ["tensordot", "inner", "batched weight", "expanded weight"]),
    ],
    ids=["convolution", "attention", "recurrent", "einsum", "product"],
)
def test_count_equals_flop_counter_with_and_without_rules(image, tokens, monkeypatch):
    model, example = blocks.assemble_model(image, tokens)
    expected = measure_macs(model, example) / len(example)
    analysis = analyze_module(model, example)
    assert count_macs(analysis).total == expected
    for name in list(RULES):
        monkeypatch.delitem(RULES, name)
    assert count_macs(Analysis(analysis.network)).total == expected


def convolve_per_example(m, x):
    kernels = m.kernel.repeat(x.shape[0], 1, 1)
    return F.conv1d(x.reshape(1, -1, 8), kernels, groups=x.shape[0]).reshape(x.shape[0], -1)


def select_branch(m, x):
    return torch.cond(x.sum() > 1e6, lambda x: m.a(m.b(x)), lambda x: m.a(x), (x,))


@pytest.mark.parametrize(
    "forward",
    [
        convolve_per_example,
        select_branch,
    ],
    ids=["computed groups", "cond"],
)
def test_count_equals_flop_counter_for_frozen_operators(forward):
    kernel = blocks.create_weight(5, 4, 3)
    model = FunctionalModule(forward, a=nn.Linear(8, 8), b=nn.Linear(8, 8), kernel=kernel)
    example = torch.randn(2, 4, 8)
    reference = (lambda x: model.a(model.b(x))) if forward is select_branch else model
    assert count_macs(analyze_module(model, example)).total * 2 == measure_macs(reference, example)


def test_loop_counts_every_iteration():
    def forward(m, x):
        def run_step(index, x):
            return index + 1, m.layer(x)

        return torch.while_loop(lambda index, _: index < 3, run_step, (torch.tensor(0), x))[1]

    analysis = analyze_module(FunctionalModule(forward, layer=nn.Linear(8, 8)), torch.randn(2, 8))
    assert count_macs(analysis).total == 3 * 8 * 8


@pytest.mark.parametrize(
    ("function", "shapes", "expected"),
    [
        (aten.matmul.default, [(2, 3, 5), (5,)], 2 * 3 * 5),
        (aten.linear.default, [(2, 5), (5,)], 2 * 5),
        (aten.addbmm.default, [(3, 7), (2, 3, 5), (2, 5, 7)], 2 * 3 * 5 * 7),
        (aten.linalg_vecdot.default, [(2, 3, 5), (5,)], 2 * 3 * 5),
        (aten.bilinear.default, [(2, 3), (2, 5), (7, 3, 5)], 2 * 7 * 3 * 5 + 2 * 7 * 5),
        (aten.conv1d.default, [(3, 8), (5, 3, 2)], 7 * 5 * 3 * 2),
        (lambda x: aten.linalg_matrix_power.default(x, 3), [(5, 5)], 2 * 5**3),
        (aten.conv_tbc.default, [(8, 2, 3), (2, 3, 5), (5,)], 7 * 2 * 2 * 3 * 5),
        (aten.cdist.default, [(2, 3, 5), (2, 7, 5)], 2 * 3 * 7 * 5),
        (aten._scaled_dot_product_flash_attention_for_cpu.default, [(2, 3, 5, 4)] * 3, 6 * 25 * 8),
        (
            lambda *operands: aten.einsum.default("ij,jk,kl->il", operands, path=[1, 2, 0, 1]),
            [(2, 3), (3, 5), (5, 7)],
            3 * 5 * 7 + 2 * 3 * 7,
        ),
    ],
)
def test_count_equals_formula(function, shapes, expected):
    assert count_graph_macs(function, *shapes) == expected

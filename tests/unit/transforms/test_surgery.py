"""The gated network, the cut network and its ONNX export compute the same outputs."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from compressor.analysis.units import Analysis
from compressor.graph import serialization
from compressor.graph.lowering import lower_program
from compressor.transforms.cut import check_cut, cut_network
from compressor.transforms.fold import plan_folds
from exporters.capture import capture_model
from exporters.resizing import resize_batch
from tests.support import blocks, patterns
from tests.support.cut_verification import randomize_defaults, sample_gates, verify_surgery
from tests.support.functional_module import FunctionalModule
from tests.support.small_networks import analyze_module


@settings(max_examples=20)
@given(
    image=st.lists(st.sampled_from(list(blocks.IMAGE)), min_size=1, max_size=4),
    tokens=st.lists(st.sampled_from(list(blocks.TOKENS)), max_size=2),
    mac_fraction=st.floats(0.3, 0.8),
    seed=st.integers(0, 1000),
)
def test_random_graphs_with_random_gates(image, tokens, mac_fraction, seed):
    torch.manual_seed(seed)
    assert verify_surgery(*blocks.assemble_model(image, tokens), mac_fraction).mac_fraction < 1


@pytest.mark.parametrize("name", [*blocks.IMAGE, *blocks.TOKENS, *blocks.VARIANTS])
def test_block_survives_two_cuts_and_serialization(name):
    model, example, block_name = blocks.assemble_single_block_model(name)
    network = lower_program(capture_model(randomize_defaults(model), example))
    torch.testing.assert_close(network(example), model.eval()(example))
    dense_count = sum(p.numel() for p in model.get_submodule(block_name).parameters())

    for _ in range(2):
        analysis = Analysis(
            serialization.deserialize_network(*serialization.serialize_network(network))
        )
        z = sample_gates(analysis, 0.6)
        z[list(analysis.branches)] = 0.7  # a closed branch would remove the block under test
        network = cut_network(analysis, z)
        assert check_cut(analysis, z, network, resize_batch(network.example, 3)) < 1e-5

    block = network.body.get_submodule(block_name)
    assert 0 < sum(p.numel() for p in block.parameters()) < dense_count


@pytest.mark.parametrize(
    ("image", "tokens"),
    [(list(blocks.IMAGE_VARIANTS), ["fractional correction"]), ([], ["lstm projection"])],
    ids=["image variants", "lstm projection"],
)
def test_cut_variants_export_to_onnx(image, tokens):
    assert verify_surgery(*blocks.assemble_model(image, tokens), 0.7).mac_fraction < 1


@pytest.mark.parametrize("name", ["lstm projection", "fractional correction"])
def test_block_with_size_constraint_survives_minimum_widths(name):
    analysis = analyze_module(*blocks.assemble_model(tokens=[name]))
    z = torch.zeros(analysis.unit_count)
    z[[family.units[0] for family in analysis.families]] = 1
    assert check_cut(analysis, z, cut_network(analysis, z), analysis.network.example) < 1e-5


def test_weight_shared_by_unrolled_steps_absorbs_fractional_gates():
    assert not plan_folds(analyze_module(*blocks.assemble_model(tokens=["gru cell"]))).rounded_nodes


def test_rounding_of_one_cell_weight_extends_to_users_of_the_other():
    def forward(m, x):
        x = m.a(x)
        return m.b(m.cell(x) + F.linear(x, m.cell.weight_ih) + x @ m.cell.weight_hh)

    layers = {"a": nn.Linear(4, 8), "cell": nn.RNNCell(8, 8), "b": nn.Linear(8, 2)}
    analysis = analyze_module(FunctionalModule(forward, **layers), torch.randn(2, 4))
    z = torch.linspace(0, 1, analysis.unit_count)
    assert check_cut(analysis, z, cut_network(analysis, z), analysis.network.example) < 1e-5


IMAGES = torch.randn(2, 3, 16, 16, generator=torch.Generator().manual_seed(0))
IDS = torch.arange(5, 29).reshape(2, 12)


@pytest.mark.parametrize(
    ("build", "example", "kinds"),
    [
        (lambda: patterns.UNet(16), IMAGES, {"channels"}),
        (lambda: patterns.C2f(8), IMAGES, {"channels", "branch", "residual width"}),
        (lambda: patterns.Upscaler(8), IMAGES, {"channels", "branch", "residual width"}),
        (lambda: patterns.RecurrentClassifier(16), IDS, {"neurons"}),
        (
            lambda: patterns.EncoderClassifier(32),
            {"input_ids": IDS, "attention_mask": (IDS % 12 != 4).long()},
            {"heads", "neurons", "branch", "residual width"},
        ),
    ],
    ids=["unet", "c2f", "upscaler", "lstm", "encoder"],
)
def test_whole_models_at_two_sizes_and_reloaded(build, example, kinds, tmp_path):
    result = verify_surgery(build(), example, 0.25, tmp_path)
    assert result.mac_fraction <= 0.25
    assert result.has_dynamic_size
    assert kinds <= result.removed_kinds


def test_closed_branch_is_removed_from_graph():
    model, example = blocks.assemble_model(tokens=["cross attention"])
    analysis = analyze_module(model, example)
    z = torch.ones(analysis.unit_count)
    z[list(analysis.branches)] = 0
    pruned = cut_network(analysis, z)
    del model[2]
    torch.testing.assert_close(pruned(example), model(example))
    assert len(pruned.graph.nodes) == len(lower_program(capture_model(model, example)).graph.nodes)

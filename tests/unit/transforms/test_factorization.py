"""The choice of layers and ranks."""

import torch

from compressor.graph.factors import Factors
from compressor.transforms import factorization
from compressor.transforms.factorization import Factorization, choose_ranks
from tests.support.small_networks import INPUT_WIDTH, create_mlp
from tests.support.transform_contexts import create_network_context


def test_larger_saving_selects_layers_and_smaller_saving_their_ranks():
    def list_candidates(loss):
        return torch.tensor([[0, 0, 0], [8, 4 * loss, 6], [16, loss, 3]], dtype=torch.float64)

    candidates = [list_candidates(loss) for loss in (1, 2, 100)]
    assert choose_ranks(candidates, 12, 12) == [8, 8, 0]
    assert choose_ranks(candidates, 3, 3) == [16, 0, 0]
    assert choose_ranks(candidates, 12, 3) == [16, 16, 0]


def test_only_the_layer_that_fails_its_parity_check_is_skipped(monkeypatch):
    context = create_network_context(create_mlp(64, 64, 64, 64), torch.randn(64, INPUT_WIDTH), 0.1)
    network, decompose_layers = context.analysis.network, factorization.decompose_layers
    assert {"linear_1", "linear_2", "linear_3"} <= Factorization().choose(network, context).keys()

    def decompose_inexactly(*arguments):
        factors = decompose_layers(*arguments)
        second, first = factors["linear_2"]
        return factors | {"linear_2": Factors(1.1 * second, first)}

    monkeypatch.setattr(factorization, "decompose_layers", decompose_inexactly)
    choice = Factorization().choose(network, context)
    assert {"linear_1", "linear_3"} <= choice.keys()
    assert "linear_2" not in choice


def test_recaptured_factors_are_not_split_again():
    x = torch.randn(64, INPUT_WIDTH)
    context = create_network_context(create_mlp(64, 64, 64), x, 0.01)
    network = context.analysis.network
    split = Factorization().run(network, context, {"input": x}).model
    assert Factorization().choose(network, context).keys() >= {"linear_1", "linear_2"}
    context = create_network_context(split, x, 0.01)
    choice = Factorization().choose(context.analysis.network, context) or {}
    result = Factorization().apply(context.analysis.network, choice)
    assert len(result.get_tensors()) == len(split.get_tensors()) + len(choice)

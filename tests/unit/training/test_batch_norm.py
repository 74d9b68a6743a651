import pytest
import torch
from torch import nn

from compressor.graph.nodes import get_operator_name
from compressor.training.batch_norm import fold_batch_norms, rebase_batch_norms
from tests.support.small_networks import analyze_module
from tests.support.trainers import create_test_trainer


@pytest.mark.parametrize(("step_count", "momentum"), [(0, 0.1), (3, 0.1), (60, 0.001)])
def test_short_phase_ends_with_current_statistics(step_count, momentum):
    norm = nn.BatchNorm1d(8, momentum=momentum)
    model = nn.Sequential(nn.Linear(4, 8), norm, nn.ReLU(), nn.Linear(8, 3)).eval()
    x, y = 10 * torch.randn(256, 4) + 20, torch.arange(256) % 3
    trainer, analysis = create_test_trainer(model, x, y, step_count=60)
    trainer.train(analysis.network, "Recovering", until=step_count / 60, decay=True)

    tensors = analysis.network.get_tensors()
    hidden = nn.functional.linear(x, tensors["0.weight"], tensors["0.bias"])
    assert trainer.step_count == step_count
    assert ((tensors["1.running_mean"] - hidden.mean(0)) / hidden.std(0)).abs().max() < 0.2
    torch.testing.assert_close(tensors["1.running_var"], hidden.var(0), rtol=0.25, atol=0)


@pytest.mark.parametrize(("preserved_nodes", "norm_count"), [((), 0), (("conv2d",), 1)])
def test_folding_preserves_outputs_and_source_network(preserved_nodes, norm_count):
    model = nn.Sequential(
        nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(),
        nn.Conv2d(4, 4, 1, bias=False), nn.BatchNorm2d(4, affine=False),
    )  # fmt: skip
    for tensor in (*model.parameters(), *model.buffers()):
        tensor.data = tensor.data + torch.rand(tensor.shape).to(tensor.dtype)
    x = torch.randn(2, 3, 5, 5)
    network = analyze_module(model.eval(), x).network
    folded = fold_batch_norms(network, preserved_nodes)
    assert list(map(get_operator_name, folded.graph.nodes)).count("batch_norm") == norm_count
    torch.testing.assert_close(folded(x), model(x))
    torch.testing.assert_close(network(x), model(x))


def test_rebasing_preserves_eval_mode_and_aligns_train_mode():
    layers = [nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 4, 1)]
    model, x = nn.Sequential(*layers, nn.BatchNorm2d(4)).eval(), 3 * torch.randn(64, 3, 8, 8) + 2
    network = analyze_module(model, x[:2]).network
    assert not torch.allclose(network.copy().train()(x), model(x), atol=0.1)
    rebase_batch_norms(network, [{"input": x}])
    torch.testing.assert_close(network(x), model(x), atol=1e-5, rtol=0)
    torch.testing.assert_close(network.train()(x), model(x), atol=0.01, rtol=0)

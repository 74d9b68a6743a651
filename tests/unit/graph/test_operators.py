import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from compressor.graph.operators import RECURRENT_OPERATORS
from tests.support.small_networks import analyze_module


class RecurrentCallRecorder(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function in RECURRENT_OPERATORS:
            self.dropout, self.train = args[5:7]
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("layer_class", [nn.LSTM, nn.GRU])
@pytest.mark.parametrize(("is_training", "expected_dropout"), [(True, 0.5), (False, 0)])
def test_recurrent_layer_sets_train_flag_for_backward(layer_class, is_training, expected_dropout):
    x = torch.randn(2, 5, 4)
    model = layer_class(4, 8, num_layers=2, dropout=0.5, batch_first=True)
    network = analyze_module(nn.Sequential(model).eval(), x).network.train(is_training)
    with RecurrentCallRecorder() as call:
        network.run({"input": x}, {})
    assert (call.dropout, call.train) == (expected_dropout, True)

import json

import pytest
import torch
from torch import nn

from compressor.graph.lowering import lower_program
from compressor.graph.serialization import deserialize_network, serialize_network
from exporters.capture import capture_model
from exporters.errors import InputError


class ConditionalModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 6), nn.Linear(6, 6)

    def forward(self, x):
        y = self.first(x)
        return torch.cond(x.sum() > 0, lambda y: self.second(y), lambda y: y * 3, (y,)), y


@pytest.fixture(scope="module")
def model():
    return ConditionalModel()


@pytest.fixture(scope="module")
def network(model):
    return lower_program(capture_model(model, torch.randn(2, 4)))


def test_network_with_control_flow_round_trips(model, network):
    description, tensors = serialize_network(network)
    restored = deserialize_network(json.loads(json.dumps(description)), tensors)
    assert restored.compute_fingerprint() == network.compute_fingerprint()
    exported = restored.export_program().exported.module()
    for x in (torch.rand(3, 4), -torch.rand(3, 4)):
        torch.testing.assert_close(restored(x), model(x))
        torch.testing.assert_close(exported(x), model(x))


def test_target_that_is_no_attribute_path_is_rejected(network):
    description, tensors = serialize_network(network)
    next(node for node in description["nodes"] if node[1] == "get_attr")[2] = "first.weight[0]"
    with pytest.raises(InputError, match="damaged"):
        deserialize_network(description, tensors)

import pytest
import safetensors.torch
import torch
from torch import nn

import compressor
from tests.support.small_networks import INPUT_WIDTH, create_mlp


def create_gated_model(model):
    return compressor.attach_gates(model, torch.randn(2, INPUT_WIDTH), macs=0.5, steps=20).train()


def train_steps(gated, steps):
    for step in steps:
        torch.manual_seed(step)
        (gated(torch.randn(8, INPUT_WIDTH)).square().mean() + gated.penalty()).backward()


@pytest.mark.parametrize("saved_step", [0, 10])
def test_training_resumes_exactly_from_state_dict(saved_step):
    model = create_mlp(32)
    original, restored = create_gated_model(model), create_gated_model(model)
    train_steps(restored, range(30, 33))  # Loading must replace this state.
    train_steps(original, range(saved_step))
    stored = safetensors.torch.save(nn.Sequential(original).state_dict())
    nn.Sequential(restored).load_state_dict(safetensors.torch.load(stored))
    for gated in (original, restored):
        train_steps(gated, range(saved_step, 20))
    assert torch.equal(original.compute_final_gates(), restored.compute_final_gates())
    assert torch.equal(original.gates.logits, restored.gates.logits)


def test_state_dict_without_matching_gates_is_rejected():
    gated = create_gated_model(create_mlp(32))
    state = gated.state_dict()
    with pytest.raises(RuntimeError, match=r"size mismatch for gates\.logits"):
        gated.load_state_dict(state | {"gates.logits": torch.zeros(1)})
    del state["gates.logits"]
    with pytest.raises(RuntimeError, match=r"Missing key.*gates\.logits"):
        gated.load_state_dict(state)

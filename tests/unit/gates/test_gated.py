import pytest
import torch

from compressor.gates.gated import GatedNetwork
from tests.support import blocks
from tests.support.cut_verification import randomize_defaults
from tests.support.small_networks import INPUT_WIDTH, analyze_module, create_mlp


@pytest.mark.parametrize("name", [*blocks.IMAGE, *blocks.TOKENS])
def test_per_example_gates_equal_loop_over_examples(name):
    model, _ = blocks.assemble_model(*(([name], []) if name in blocks.IMAGE else ([], [name])))
    x = torch.randn(3, 3, 4, 4)
    gated = GatedNetwork(analyze_module(randomize_defaults(model), x))
    z = (1.6 * gated.sample_noise(3) - 0.3).clamp(0, 1)
    assert not torch.equal(z[0], z[1])
    expected = torch.cat([gated({"input": x[[i]]}, z[i]) for i in range(3)])
    torch.testing.assert_close(gated({"input": x}, z), expected, atol=1e-5, rtol=1e-4)


def test_closed_unit_is_zero_in_gated_feature():
    model, x = create_mlp(4), torch.randn(3, INPUT_WIDTH)
    gated, z = GatedNetwork(analyze_module(model)), torch.tensor([1, 0, 0.5, 1])
    gated.set_gated_features({"relu": -1})
    recorded_values = dict.fromkeys(["relu", "linear"])
    gated({"input": x}, z, recorded_values=recorded_values)
    torch.testing.assert_close(recorded_values, {"relu": model[:2](x) * z, "linear": model[0](x)})

import torch
from torch import nn

from compressor.graph.generated_code import GeneratedCode
from compressor.graph.operators import evaluate_node
from tests.support.small_networks import analyze_module


def test_generated_code_equals_interpreter_in_both_modes():
    model = nn.Sequential(nn.Conv2d(3, 4, 1, stride=2), nn.BatchNorm2d(4), nn.ReLU())
    inputs = {"input": torch.randn(2, 3, 4, 4)}
    interpreted = analyze_module(model.eval(), inputs["input"]).network
    generated = interpreted.copy()
    generated.generated_code = GeneratedCode(generated.body)

    def run_with_doubled_activation(network):
        (relu,) = network.graph.find_nodes(op="call_function", target=torch.ops.aten.relu.default)
        recorded_values = dict.fromkeys(["conv2d", relu.name])
        output = network.run(
            inputs, {relu: lambda *args: 2 * evaluate_node(*args)}, recorded_values
        )
        return output, recorded_values, network.get_tensors()

    for mode in (False, True, False):
        torch.testing.assert_close(
            run_with_doubled_activation(generated.train(mode)),
            run_with_doubled_activation(interpreted.train(mode)),
        )

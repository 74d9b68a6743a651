import io
from pathlib import Path

import pytest
import torch
from torch import nn

from compressor.analysis.units import Analysis
from compressor.graph.lowering import lower_program
from compressor.graph.serialization import deserialize_network, serialize_network
from compressor.transforms.cut import cut_network
from exporters.capture import capture_model
from exporters.errors import InputError
from exporters.program import Program
from tests.support.functional_module import FunctionalModule
from tests.support.small_networks import INPUT_WIDTH, analyze_module


def save_to_bytes(exported):
    torch.export.save(exported, buffer := io.BytesIO())
    return buffer.getvalue()


def create_branching_network():
    def forward(self, x):
        return self.mlp(x if x.shape[1] <= 20 and x.shape[1] % 2 == 0 else -x)

    mlp = nn.Sequential(nn.Linear(3, 8), nn.ReLU(), nn.Linear(8, 2))
    return lower_program(capture_model(FunctionalModule(forward, mlp=mlp), torch.randn(2, 6, 3)))


def assert_accepts_even_lengths_up_to_20(model, error):
    assert model(torch.randn(1, 20, 3)).shape == (1, 20, 2)
    for length in (7, 22):
        with pytest.raises(error):
            model(torch.randn(1, length, 3))


def test_size_constraints_survive_cut_and_storage():
    analysis = Analysis(create_branching_network())
    pruned = cut_network(analysis, (torch.arange(analysis.unit_count) % 2).float())
    restored = deserialize_network(*serialize_network(pruned))
    assert_accepts_even_lengths_up_to_20(restored, InputError)
    assert set(restored.export_program().size_constraints) == set(analysis.network.size_constraints)


def test_size_constraints_survive_a_pt2_file():
    contents = save_to_bytes(create_branching_network().export_program().exported)
    exported = torch.export.load(io.BytesIO(contents))
    assert_accepts_even_lengths_up_to_20(exported.module(), (RuntimeError, AssertionError))
    loaded = lower_program(Program.from_exported(exported, ["x"]))
    recaptured = lower_program(capture_model(loaded, torch.randn(2, 6, 3)))
    assert_accepts_even_lengths_up_to_20(recaptured, InputError)


def test_static_length_of_a_pt2_file_stays_static():
    model, x = FunctionalModule(lambda _, x: x.sum(1) / x.shape[1]), torch.randn(2, 6)
    loaded = lower_program(Program.from_exported(torch.export.export(model, (x,)), ["x"]))
    program = capture_model(loaded, x)
    assert (program.dynamic_axes, program.size_constraints) == ({"x": [0]}, ())


def test_pt2_file_contains_no_local_paths():
    contents = save_to_bytes(create_branching_network().export_program().exported)
    for directory in (Path(torch.__file__).parent, Path(__file__).parents[3]):
        assert str(directory).encode() not in contents


def test_batch_norm_without_momentum_updates_its_statistics():
    model = nn.Sequential(nn.BatchNorm1d(3, momentum=None))
    network, x = lower_program(capture_model(model, torch.randn(2, 3))), torch.randn(16, 3) + 5
    network.train()(x)
    torch.testing.assert_close(network.get_tensors()["0.running_mean"], 0.1 * x.mean(0))


def test_network_takes_the_arguments_of_its_model():
    model = FunctionalModule(lambda self, x: self.layer(x["a"] - x["b"]), layer=nn.Linear(3, 2))
    x = {"a": torch.randn(2, 3).double(), "b": torch.randn(2, 3).double()}
    network = lower_program(capture_model(model.double(), x))
    for output in (network(x), network(x=x), network(*x.values())):
        torch.testing.assert_close(output, model(x).float())


def test_train_and_eval_modes_match_source_model():
    model = nn.Sequential(
        nn.Linear(INPUT_WIDTH, 8), nn.BatchNorm1d(8), nn.Dropout(0.5), nn.Linear(8, 2)
    )
    network, x = analyze_module(model).network, torch.randn(32, INPUT_WIDTH)
    for mode in (True, False):
        torch.manual_seed(1)
        expected = model.train(mode)(x)
        torch.manual_seed(1)
        torch.testing.assert_close(network.train(mode)(x), expected)

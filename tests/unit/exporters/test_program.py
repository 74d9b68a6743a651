import io

import pytest
import torch
from torch import nn

from exporters.capture import capture_model
from exporters.constraints import find_violation
from exporters.errors import InputError
from exporters.program import FixedBatchError, Program
from exporters.signature import ModelCallError
from tests.support.functional_module import FunctionalModule


def test_model_without_size_branches_has_no_constraints():
    model = nn.Sequential(nn.Conv2d(3, 4, 3, 2), nn.MaxPool2d(2), nn.Conv2d(4, 4, 1))
    program = capture_model(model, torch.randn(1, 3, 12, 12))
    assert (program.dynamic_axes, program.size_constraints) == ({"input": [0, 2, 3]}, ())


def test_stride_comparisons_are_not_constraints():
    def forward(self, x):
        windows = x.view(x.shape[0], x.shape[1] // 4, 4, 4).transpose(1, 2).reshape(-1, 4, 4)
        return self.layer(windows)

    model, x = FunctionalModule(forward, layer=nn.Linear(4, 4)), torch.randn(2, 8, 4)
    program = capture_model(model, x)
    assert (program.dynamic_axes, program.size_constraints) == ({"x": [0, 1]}, ())


def test_branch_that_a_stride_guard_implies_is_a_constraint():
    def forward(self, x):
        features = self.conv(x)
        return features * 2 if features.shape[2] > 1 else features

    model = FunctionalModule(forward, conv=nn.Conv1d(2, 2, 3, stride=8, padding=1))
    constraints = capture_model(model, torch.randn(2, 2, 32)).size_constraints
    assert find_violation(constraints, {"x": (1, 2, 8)})
    assert not find_violation(constraints, {"x": (1, 2, 9)})


def test_declared_ranges_of_a_program_are_constraints():
    length = 2 * torch.export.Dim("half", min=3, max=5)
    exported = torch.export.export(nn.ReLU(), (torch.ones(2, 8),), dynamic_shapes=({1: length},))
    torch.export.save(exported, buffer := io.BytesIO())
    constraints = Program.from_exported(torch.export.load(buffer), ["x"]).size_constraints
    assert [n for n in range(20) if not find_violation(constraints, {"x": (2, n)})] == [6, 8, 10]


def test_length_that_python_iterates_over_is_static():
    model = FunctionalModule(lambda _, x: sum(x[:, i] for i in range(x.shape[1])))
    assert capture_model(model, torch.randn(2, 6)).dynamic_axes == {"x": [0]}


def test_len_of_a_tensor_keeps_the_batch_dynamic():
    model = FunctionalModule(lambda _, x: x.view(len(x), -1))
    program = capture_model(model, torch.randn(2, 1, 2, 3))
    assert program.run_graph({"x": torch.ones(5, 1, 2, 3)}).shape == (5, 6)


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda _, x: x.view(1, 4), r"runs at batch size 1, .*test_program\.py:\d+"),
        (lambda _, x: x.view(8, 4), "runs at batch size 8"),
        (lambda _, x: torch.stack([x[i] for i in range(x.shape[0])]), "fixes axis 0 of x at test_"),
        (lambda _, x: x + 1 if x.shape[0] % 2 else x, "must accept batch size 1"),
    ],
)
def test_fixed_batch_size_is_named(function, cause):
    with pytest.raises(FixedBatchError, match=cause):
        capture_model(FunctionalModule(function), torch.randn(2, 4))


def test_wrong_feature_count_is_not_reported_as_fixed_batch():
    with pytest.raises(ModelCallError, match=r"shape input \[5\]"):
        capture_model(nn.Linear(4, 3), torch.randn(2, 5))


def test_data_dependent_branch_is_named_without_a_graph_dump(capfd):
    def forward(_, x):
        if x.sum() > 0:
            return x
        return -x

    with pytest.raises(InputError, match=r"data-dependent.*test_program\.py:\d+: `if x.sum\(\) >"):
        capture_model(FunctionalModule(forward), torch.randn(2, 4))
    assert capfd.readouterr() == ("", "")


def test_transformer_decoder_mask_is_captured():
    def forward(self, x):
        mask = nn.Transformer.generate_square_subsequent_mask(x.shape[1])
        return self.decoder(x, x, tgt_mask=mask)

    decoder = nn.TransformerDecoder(nn.TransformerDecoderLayer(8, 2, 8, batch_first=True), 1)
    model, x = FunctionalModule(forward, decoder=decoder).eval(), torch.randn(3, 7, 8)
    program = capture_model(model, x[:, :4])
    torch.testing.assert_close(program.run_graph({"x": x}), model(x))

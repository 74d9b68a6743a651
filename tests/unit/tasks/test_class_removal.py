import pytest
import torch
from torch import nn

from compressor.graph.lowering import lower_program
from compressor.tasks.class_removal import remove_classes
from exporters.capture import capture_model

CLASS_COUNT, KEPT = 7, [1, 2, 5]


class TwoHeads(nn.Module):
    def __init__(self, combine):
        super().__init__()
        self.first, self.second = nn.Linear(4, CLASS_COUNT), nn.Linear(4, CLASS_COUNT)
        self.combine = combine

    def forward(self, x):
        return self.combine(self.first(x), self.second(x))


def remove_from_module(model, x, output_name="output"):
    return remove_classes(lower_program(capture_model(model, x)), output_name, KEPT)


@pytest.mark.parametrize(
    ("model", "input_shape", "is_sliced"),
    [
        (nn.Linear(4, CLASS_COUNT), [4], True),
        (nn.Linear(4, CLASS_COUNT, bias=False), [5, 4], True),
        (nn.Conv2d(4, CLASS_COUNT, 1), [4, 3, 3], True),
        (
            nn.Sequential(nn.Conv2d(4, CLASS_COUNT, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten()),
            [4, 3, 3],
            True,
        ),
        (TwoHeads(lambda a, b: (a + b) / 2), [4], True),
        (TwoHeads(lambda a, b: a.cumsum(1) + b), [4], False),
        (TwoHeads(lambda a, b: a - b.mean(1, keepdim=True)), [4], False),
        (TwoHeads(lambda a, b: (a + b).reshape(-1, CLASS_COUNT)), [4], False),
    ],
)
def test_kept_classes_are_unchanged(model, input_shape, is_sliced):
    x = torch.randn(3, *input_shape)
    network = remove_from_module(model, x)
    expected = model(x).index_select(1 if x.ndim > 3 else -1, torch.tensor(KEPT))
    torch.testing.assert_close(network(x), expected)
    row_counts = {len(weight) for weight in network.parameters()}
    assert row_counts == {len(KEPT) if is_sliced else CLASS_COUNT}


@pytest.mark.parametrize("normalize", [nn.Softmax(1), nn.LogSoftmax(1)])
def test_softmax_covers_kept_classes(normalize):
    layer, x = nn.Linear(4, CLASS_COUNT), torch.randn(3, 4)
    network = remove_from_module(nn.Sequential(layer, normalize), x)
    torch.testing.assert_close(network(x), normalize(layer(x)[:, KEPT]))


def test_other_outputs_keep_all_classes():
    model, x = TwoHeads(lambda a, b: {"logits": a, "other": a + b}), torch.randn(3, 4)
    expected = model(x) | {"logits": model(x)["logits"][:, KEPT]}
    torch.testing.assert_close(remove_from_module(model, x, "logits")(x), expected)

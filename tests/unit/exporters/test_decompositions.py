import pytest
import torch
from torch import nn

import exporters
from exporters.runtime import Session


@pytest.mark.parametrize(
    ("pool", "shape", "other_shapes"),
    [
        (nn.AdaptiveAvgPool1d(4), (2, 3, 16), [(1, 3, 3), (2, 3, 21)]),
        (nn.AdaptiveMaxPool1d(4), (2, 3, 16), [(1, 3, 3), (2, 3, 23)]),
        (nn.AdaptiveAvgPool3d((1, 3, 1)), (2, 2, 2, 4, 2), [(1, 2, 3, 7, 2)]),
        (nn.AdaptiveAvgPool2d((2, 3)), (2, 2, 6, 6), [(1, 2, 7, 11)]),
        (nn.AdaptiveMaxPool2d((1, 3), return_indices=True), (2, 2, 5, 7), [(1, 2, 4, 11)]),
    ],
)
def test_adaptive_pooling_is_exact_at_any_size(tmp_path, pool, shape, other_shapes):
    exporters.export(pool, torch.randn(shape), tmp_path / "m.onnx")
    session = Session(tmp_path / "m.onnx")
    for x in map(torch.randn, other_shapes):
        expected = pool(x) if isinstance(pool(x), tuple) else (pool(x),)
        torch.testing.assert_close(tuple(session({"input": x}).values()), expected)

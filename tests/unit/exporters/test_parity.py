import pytest
import torch

from exporters.errors import CheckFailed
from exporters.parity import require_equal

EXPECTED = torch.tensor([100.0, 1.0])


def test_error_is_relative_to_the_output_scale():
    assert require_equal(EXPECTED, EXPECTED + 0.005, "a = b") == pytest.approx(5e-5, rel=0.01)


@pytest.mark.parametrize("actual", [[100.0, 1.02], [100.0, float("nan")], [100.0], []])
def test_different_outputs_fail(actual):
    with pytest.raises(CheckFailed, match="a = b"):
        require_equal(EXPECTED, torch.tensor(actual), "a = b")


def test_empty_outputs_are_equal():
    assert require_equal(torch.empty(0, 4), torch.empty(0, 4), "a = b") == 0

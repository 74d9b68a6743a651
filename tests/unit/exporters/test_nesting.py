import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from exporters.errors import InputError
from exporters.nesting import flatten_arguments, get_parameter_name, unflatten_arguments

KEYS = st.text('a0.[]{}"\\ é', max_size=4) | st.integers(-2, 2)
NESTED_TENSORS = st.recursive(
    st.integers(0, 99).map(torch.tensor),
    lambda items: st.lists(items, min_size=1) | st.dictionaries(KEYS, items, min_size=1),
    max_leaves=6,
)


@given(NESTED_TENSORS)
def test_unflatten_inverts_flatten(value):
    inputs = flatten_arguments({"x": value})
    assert unflatten_arguments(inputs) == {"x": value}
    assert {get_parameter_name(name) for name in inputs} == {"x"}


def test_non_tensor_leaf_is_refused_by_path():
    with pytest.raises(InputError, match=r"x\.ids\[1\] has type str"):
        flatten_arguments({"x": {"ids": [torch.ones(1), "a"]}})

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from compressor.analysis.reasons import MODEL_INPUT
from compressor.analysis.slots import Slots


@given(st.lists(st.tuples(st.integers(0, 19), st.integers(0, 19))), st.integers(0, 19))
def test_union_find_agrees_with_sets(pairs, frozen):
    slots = Slots()
    axis, classes = slots.allocate(20), [{i} for i in range(20)]
    slots.freeze(axis[[frozen]], MODEL_INPUT)
    slots.tie(*np.array(pairs, int).reshape(-1, 2).T)
    for a, b in pairs:
        merged = classes[a] | classes[b]
        classes = [merged if i in merged else members for i, members in enumerate(classes)]
    assert slots.find_roots(axis).tolist() == [-1 if frozen in c else min(c) for c in classes]


def test_frozen_factor_selects_the_other_factor():
    slots = Slots()
    channels = slots.allocate(6)
    _, head_size = slots.unflatten(channels, [2, 3])
    slots.freeze(head_size, MODEL_INPUT)
    slots.resolve_factorizations()
    assert slots.find_roots(channels).tolist() == [0, 0, 0, 3, 3, 3]

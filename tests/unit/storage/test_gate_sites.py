import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from compressor.analysis.units import Analysis
from compressor.storage.gate_sites import collect_from_sites, group_by_site
from exporters.errors import InputError
from tests.support.small_networks import analyze_module, create_mlp

UNIT_COUNT = 4 + 3
Z = torch.linspace(0, 0.9, UNIT_COUNT)


@pytest.fixture(scope="module")
def analysis():
    return analyze_module(create_mlp(4, 3))


@given(st.lists(st.floats(0, 1, width=32), min_size=UNIT_COUNT, max_size=UNIT_COUNT))
def test_values_round_trip(analysis, values):
    stored = group_by_site(analysis, torch.tensor(values))
    assert collect_from_sites(analysis, stored, UNIT_COUNT).tolist() == values


def test_units_of_a_newer_analysis_are_open(analysis):
    earlier = Analysis(analysis.network, keep=["0"])
    stored = group_by_site(earlier, Z[: earlier.unit_count])
    del stored["_2_weight/1"]  # as if no rule had existed for this layer
    expected = [1.0] * 4 + Z[:3].tolist()
    assert collect_from_sites(analysis, stored, earlier.unit_count).tolist() == expected


def test_missing_site_is_an_error(analysis):
    stored = group_by_site(analysis, Z)
    del stored["_2_weight/1"]
    with pytest.raises(InputError, match="lack the values at '_2_weight/1'"):
        collect_from_sites(analysis, stored, UNIT_COUNT)


@pytest.mark.parametrize("site", ["renamed/1", "_2_weight/1"])
def test_unknown_site_or_width_is_an_error(analysis, site):
    with pytest.raises(InputError, match="match no layer"):
        collect_from_sites(analysis, group_by_site(analysis, Z) | {site: torch.ones(9)}, UNIT_COUNT)


def test_closed_gate_on_frozen_channel_is_an_error(analysis):
    with pytest.raises(InputError, match="frozen or coupled"):
        collect_from_sites(
            Analysis(analysis.network, ["0"]), group_by_site(analysis, Z), UNIT_COUNT
        )

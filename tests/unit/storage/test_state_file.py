from pathlib import Path

import pytest
import torch
from safetensors import safe_open

from compressor.storage.state_file import load_state, save_state
from exporters.errors import InputError
from tests.support.stored_runs import STATE_PATH, copy_fixture, edit_state_file

RUN_DIRECTORY = Path("run")


@pytest.fixture
def state():
    """A gated state, which is saved in `run/` in the current format."""
    copy_fixture("awaiting_cut_gathers")
    state = load_state(RUN_DIRECTORY)
    state.earlier_sizes = [state.teacher]
    save_state(state, RUN_DIRECTORY)
    return state


def test_state_round_trips(state):
    restored = load_state(RUN_DIRECTORY)
    assert (restored.settings, restored.record) == (state.settings, state.record)
    assert torch.equal(restored.learned_gates.z, state.learned_gates.z)
    assert torch.equal(restored.learned_gates.is_open, state.learned_gates.is_open)
    for actual, expected in [
        (restored.network, state.network),
        (restored.earlier_sizes[0], state.teacher),
    ]:
        torch.testing.assert_close(actual.get_tensors(), expected.get_tensors(), rtol=0, atol=0)


def test_header_keys_and_tensor_names_are_pinned(state):
    with edit_state_file() as (header, tensors):
        assert list(header) == ["format", "settings", "record", "networks", "gates"]
        assert (header["format"], list(header["networks"])) == (3, ["network", "teacher", "size0"])
        network_keys = {"nodes", "parameters", "subgraphs", "dynamic", "size_constraints"}
        assert header["networks"]["network"].keys() == network_keys
        assert {"network/weights/0.weight", "z/_2_weight/1", "open/_2_weight/1"} <= tensors.keys()
    with safe_open(STATE_PATH, "pt") as file:
        assert file.metadata().keys() == {"gatecut", "sha256"}


@pytest.mark.parametrize("part", ["header", "tensor", "tensor name"])
def test_changed_contents_fail_the_checksum(state, part):
    with edit_state_file() as (header, tensors):
        if part == "header":
            header["settings"]["seed"] += 1
        elif part == "tensor":
            tensors["network/weights/0.weight"][3, 3] += 1e-6
        else:
            tensors["z/renamed/1"] = tensors.pop("z/_2_weight/1")
    with pytest.raises(InputError, match="checksum"):
        load_state(RUN_DIRECTORY)


def test_truncated_file_is_an_input_error(state):
    STATE_PATH.write_bytes(STATE_PATH.read_bytes()[:-100])
    with pytest.raises(InputError, match="is damaged"):
        load_state(RUN_DIRECTORY)


def test_later_format_asks_for_an_upgrade(state):
    with edit_state_file() as (header, _):
        header["format"] += 1
    with pytest.raises(InputError, match="upgrade gatecut"):
        load_state(RUN_DIRECTORY)

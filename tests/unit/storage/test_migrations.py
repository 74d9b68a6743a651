"""Cases that the compatibility fixtures do not hold as they were recorded."""

from pathlib import Path

import pytest
import torch

from compressor.storage.migrations import decode_checkpoint
from compressor.storage.state_file import load_state
from exporters.errors import InputError
from tests.support.stored_runs import (
    CHECKPOINT_PATH,
    copy_fixture,
    edit_checkpoint,
    edit_state_file,
)


def load_checkpoint():
    return decode_checkpoint(torch.load(CHECKPOINT_PATH, weights_only=True), CHECKPOINT_PATH)


@pytest.mark.parametrize(
    ("section", "key"), [("notes", "is cut"), ("record", "spent"), ("learner", "phase")]
)
def test_unmatched_checkpoint_key_is_an_error(section, key):
    copy_fixture("checkpoint_recovery")
    with edit_checkpoint() as contents:
        contents[section]["renamed"] = contents[section].pop(key)
    with pytest.raises(InputError, match=r"unknown key 'renamed'|is damaged"):
        load_checkpoint()


@pytest.mark.parametrize("site", ["head_weight/1", "add"])
def test_missing_gate_site_is_an_error(site):
    copy_fixture("awaiting_cut_branches")
    with edit_state_file() as (_, tensors):
        tensors["z/renamed"] = tensors.pop(f"z/{site}")
    with pytest.raises(InputError, match="stored gates"):
        load_state(Path("run"))


def test_channel_round_keeps_its_stage():
    copy_fixture("checkpoint_l0")
    with edit_checkpoint() as contents:
        contents["notes"]["round"] = {
            "evidence": contents["notes"]["round"]["evidence"],
            "until": 0.3,
        }
    state = load_checkpoint()["search"].strategy_state
    assert (state.stage, state.gate_round.end) == ("channel_round", 0.3)


def test_latency_history_is_restored():
    copy_fixture("checkpoint_second_size")
    with edit_checkpoint() as contents:
        expected_speedups = contents["decisions"][1]["speed-ups by predicted cost"]
    history = load_checkpoint()["latency_history"]
    assert history.speedups_by_cost == expected_speedups
    assert list(history.measured_speedups.values()) == list(expected_speedups.values())[1:]
    kernel, _ = history.layer_fits["linear", (), True, False]
    assert (kernel.input_width, kernel.output_width, kernel.batch_size) == (8, 64, 1024)

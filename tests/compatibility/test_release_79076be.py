"""What release 79076be stored is restored with the same values, and finishes.

Weights after further training are not compared, as the training arithmetic may change.
"""

import copy
import json
from pathlib import Path

import pytest
import torch

from compressor.analysis.units import Analysis
from compressor.core.measurement_cache import LatencyHistory
from compressor.core.settings import Settings
from compressor.cost.latency import LatencyModel
from compressor.cost.latency_table import LatencyTable
from compressor.cost.profiler import describe_workload
from compressor.frontends.loader import load_model
from compressor.pipeline.capture import analyze_model
from compressor.storage.gate_sites import group_by_site
from compressor.storage.migrations import RESTARTED_GATES_NOTE, decode_checkpoint
from compressor.storage.run import ActiveRun
from compressor.storage.state_file import load_state
from tests.support.project import run_command, run_expecting_input_error, run_for_report
from tests.support.stored_runs import CHECKPOINT_PATH, copy_fixture, edit_checkpoint

GOAL_MISSED = 3


@pytest.fixture
def resumed_states(monkeypatch):
    """Receives a copy of the live state before the first training step."""
    states = []

    def record_first_state(run, create_checkpoint):
        if not states:
            states.append(copy.deepcopy(create_checkpoint()))

    monkeypatch.setattr(ActiveRun, "save_checkpoint_if_due", record_first_state)
    return states


def sum_tensor(tensor):
    return float(tensor.detach().double().sum())


def sum_moments(moments):
    sums = map(sum_tensor, (moments.step, moments.exp_avg, moments.exp_avg_sq))
    return dict(zip(("step", "exp_avg", "exp_avg_sq"), sums, strict=True))


def list_by_site(analysis, values):
    return {site: x.tolist() for site, x in group_by_site(analysis, values).items()}


def get_shapes(network):
    return {name: list(tensor.shape) for name, tensor in network.get_tensors().items()}


def list_key_paths(value, prefix=""):
    if isinstance(value, list):
        return {path for item in value for path in list_key_paths(item, prefix)}
    items = value.items() if isinstance(value, dict) else []
    return {path for k, x in items for path in (prefix + k, *list_key_paths(x, f"{prefix}{k}."))}


def assert_networks_match(networks, descriptions):
    for network, expected in zip(networks, descriptions, strict=True):
        tensors = network.get_tensors()
        assert get_shapes(network) == expected["shapes"]
        sums = {name: sum_tensor(tensor) for name, tensor in tensors.items()}
        assert sums == pytest.approx(expected["weight_sums"], rel=1e-9, abs=1e-9)
        for name, indices in expected["gather_indices"].items():
            assert tensors[name].tolist() == indices


def assert_state_matches(state, expected):
    assert_networks_match(
        [state.network, *state.earlier_sizes], [expected["network"], *expected["sizes"]]
    )
    if expected["teacher"]:
        assert_networks_match([state.teacher], [expected["teacher"]])
    assert state.record.progress == expected["progress"]
    assert len(state.record.rounds) == expected["round_count"]


def assert_position_matches(contents, expected):
    budget, position = contents["trainer"].budget, contents["trainer"].position
    assert budget.offset == expected["clock"]["offset"]
    assert budget.example_count == expected["clock"]["seen"]
    assert expected["stream_position"] == {
        "window": position.window,
        "taken": position.batch_count,
        "longest": position.max_length,
    }
    assert len(contents["record"].rounds) == expected["round_count"]
    assert len(contents["trainer"].distiller.feature_bounds) == expected["distillation_pair_count"]
    assert_networks_match([contents["search"].network], [expected["network"]])
    assert_networks_match(contents["search"].finished_sizes, expected["finished_sizes"])


def assert_gates_match(gates, analysis, expected):
    assert list_by_site(analysis, gates.logits) == expected["logits_by_site"]
    assert sum_moments(gates.moments) == pytest.approx(expected["optimizer_sums"])
    assert gates.progress == expected["done"]
    assert gates.accumulated_lag == pytest.approx(expected["accumulated_lag"], rel=1e-6)
    assert gates.loss_gradient_norm == pytest.approx(expected["loss_pull"], rel=1e-6)
    assert gates.history == expected["history"]
    if "critic" in expected:
        assert gates.critic.gram.tolist() == expected["critic"]["gram"]
        assert gates.critic.cross.tolist() == expected["critic"]["cross"]


def resume_run():
    """Return the report. A goal that depends on timings may be missed on a busy machine."""
    result = run_command("compress --resume --json")
    assert result.exit_code in (0, GOAL_MISSED), result.stderr
    return json.loads(result.stdout)


@pytest.mark.parametrize("name", ["finished", "finished_int8", "finished_sizes"])
def test_finished_run_is_restored(name):
    expected = copy_fixture(name)
    report = json.loads(Path("run/report.json").read_text())
    state = load_state(Path("run"))
    assert_state_matches(state, expected["restored"])
    for entry, stored in zip(state.record.rounds, report["rounds"], strict=True):
        assert stored.items() <= entry.to_report_entry().items()
    assert state.record.speedups_tried == report["speedups_tried"]
    assert resume_run() == report


def test_deleted_model_is_reported_and_exported_again():
    copy_fixture("finished")
    Path("run/model.onnx").unlink()
    assert "model.onnx is missing" in run_expecting_input_error("compress --resume")
    assert run_for_report("export run --overwrite")["goal"] == resume_run()["goal"]


def test_random_split_with_absent_classes_is_reproduced_for_cut_and_export():
    copy_fixture("awaiting_cut_transposed")
    Path("run/config.toml").rename("config.toml")  # the model's name is in this file only
    assert "the train data has changed" in run_expecting_input_error("cut run")
    Path("config.toml").rename("run/config.toml")
    run_for_report("cut run")
    assert run_for_report("export run")["goal"]["met"]


def test_checkpoint_with_absent_classes_resumes_without_the_classes_option():
    copy_fixture("checkpoint_absent_classes")
    result = run_command("compress --resume")
    assert result.exit_code == 0, result.stderr
    assert "The other 7 were not protected" in result.stderr


def test_finished_run_exports_the_same_model_and_report_keys():
    expected = copy_fixture("finished")
    report = run_for_report("export run -o exported")
    assert report["model"]["macs"] == expected["result"]["macs"]
    assert report["scores"]["val"]["value"] == pytest.approx(expected["result"]["validation_score"])
    assert set(expected["report_key_paths"]) <= list_key_paths(report)


@pytest.mark.parametrize("name", ["branches", "gathers", "transposed"])
def test_stored_gates_are_restored_and_cut(name):
    expected = copy_fixture(f"awaiting_cut_{name}")
    state, expected_gates = load_state(Path("run")), expected["restored"]["gates"]
    assert_state_matches(state, expected["restored"])
    analysis, z, is_open = (
        state.learned_gates.analysis,
        state.learned_gates.z,
        state.learned_gates.is_open,
    )
    assert list_by_site(analysis, z) == expected_gates["z_by_site"]
    assert list_by_site(analysis, is_open.float()) == expected_gates["is_open_by_site"]

    run_for_report("cut run")
    assert get_shapes(load_state(Path("run")).network) == expected["result"]["shapes"]


@pytest.mark.parametrize(
    "name", ["checkpoint_l0", "checkpoint_decore", "checkpoint_recovery", "checkpoint_second_size"]
)
def test_checkpoint_resumes_within_its_phase(name, resumed_states):
    expected = copy_fixture(name)["restored"]
    report = resume_run()
    (contents,) = resumed_states
    search, trainer = contents["search"], contents["trainer"]
    assert_position_matches(contents, expected)
    assert trainer.phase.start == expected["phase"]["start"]
    assert trainer.phase.step_count == expected["phase"]["step_count"]
    for weight_name, sums in expected["phase"]["optimizer_sums"].items():
        moments = trainer.phase.moments[weight_name.removeprefix("body.")]
        assert sum_moments(moments) == pytest.approx(sums)
    assert (search.recovery is not None) == expected["is_cut"]
    if expected["gates"]:
        assert_gates_match(trainer.gates, Analysis(search.network.eval()), expected["gates"])
        assert search.strategy_state.budget == expected["round_cache"]["budget"]
        assert search.strategy_state.gate_round.end == expected["phase"]["until"]

    assert len(report["rounds"]) == expected["round_count"] + (not expected["is_cut"])
    assert len(report["sizes"]) == expected["finished_size_count"]
    assert report["goal"]["met"] or report["goal"]["name"] == "speedup"


def test_gate_round_restarts_from_stored_weights_if_unit_count_changed(resumed_states):
    expected = copy_fixture("checkpoint_l0")["restored"]
    with edit_checkpoint() as contents:  # as if the release had frozen one more unit
        gates = contents["learner"]["phase"]["gates"]
        gates["logits"] = gates["logits"][:-1]
    report = resume_run()
    assert_networks_match([resumed_states[0]["search"].network], [expected["network"]])
    assert resumed_states[0]["trainer"].phase.start > expected["clock"]["progress"]
    assert RESTARTED_GATES_NOTE in report["notes"]
    assert len(report["rounds"]) == expected["round_count"] + 1
    assert report["goal"]["met"]


@pytest.mark.parametrize("stage", ["descent", "recovery"])
def test_accuracy_search_resumes_from_its_candidates(stage):
    expected = copy_fixture(f"checkpoint_search_{stage}")["restored"]
    contents = decode_checkpoint(torch.load(CHECKPOINT_PATH, weights_only=True), CHECKPOINT_PATH)
    state, expected_search = contents["search"].strategy_state, expected["search"]
    assert_position_matches(contents, expected)
    uncut, *networks = (candidate.network for candidate in state.candidates)
    passed = [expected_search["passed"]] if stage == "recovery" else []
    assert uncut is None
    assert_networks_match(networks[:-1], expected_search["path"] + passed)
    assert networks[-1].compute_fingerprint() == contents["search"].network.compute_fingerprint()

    report = resume_run()
    assert report["model"]["params"] < report["dense"]["params"]
    assert report["rounds"][0] == contents["record"].rounds[0].to_report_entry()


def test_latency_table_predicts_the_same_times():
    expected = copy_fixture("latency_table")["restored"]
    settings = Settings.from_options({"speedup": 1.5, "batch": 64, "latency_table": "latency.json"})
    model, _ = load_model("project.py:load_cnn", None)
    _, analysis = analyze_model(model, {"x": torch.randn(2, 1, 8, 8)}, settings)
    table = LatencyTable(
        Path("latency.json"), describe_workload(analysis.network, settings), LatencyHistory()
    )
    cost_model = LatencyModel(analysis, table, settings.deployment.batch)
    assert cost_model.block_sizes.convolution == expected["blocks"]["convolution"]
    assert cost_model.block_sizes.matmul == expected["blocks"]["matmul"]
    assert cost_model.dense_cost == pytest.approx(expected["dense_seconds"])
    for fraction, speedup in expected["speedup_by_share"].items():
        assert table.measure_speedup(analysis.network, float(fraction)) == pytest.approx(speedup)

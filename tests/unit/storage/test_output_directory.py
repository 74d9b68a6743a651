"""Publishing replaces and deletes only the files that the manifest records."""

import os
import shutil
from pathlib import Path

import pytest

from compressor.core.settings import Settings
from compressor.storage import output_plans, run_directory
from compressor.storage.locking import lock_directory
from compressor.storage.manifest import MANIFEST_FILENAME
from compressor.storage.output_directory import OutputDirectory, stage_single_file
from exporters.errors import InputError

COMPRESS_PLAN = output_plans.plan_compress(Settings())
FIXTURES = Path(__file__).parents[2] / "compatibility/fixtures"


def publish_files(path, plan, contents):
    notices = []
    with (
        OutputDirectory.open(path, notices.append) as directory,
        directory.stage_files(plan) as staging,
    ):
        for name, text in contents.items():
            (staging / name).write_text(text)
    return notices


def require_no_conflicts(path, plan):
    with OutputDirectory.open(path) as directory:
        directory.require_no_conflicts(plan)


def read_files(path):
    return {
        file.name: file.read_text() for file in path.iterdir() if file.name != MANIFEST_FILENAME
    }


def test_obsolete_results_are_deleted_and_user_files_are_kept(tmp_path):
    old = {"model.onnx": "old", "model-2x.onnx": "old", "model-4x.onnx": "old"}
    publish_files(tmp_path, COMPRESS_PLAN, old)
    user_files = dict.fromkeys(["model-4x.onnx", "model-3x.onnx", "model.onnx.data"], "user")
    for name, text in user_files.items():
        (tmp_path / name).write_text(text)
    assert publish_files(tmp_path, COMPRESS_PLAN, {"model.onnx": "new"}) == []
    assert read_files(tmp_path) == user_files | {"model.onnx": "new"}


def test_conflicting_user_files_are_backed_up(tmp_path):
    for text in ("first", "second"):
        (tmp_path / "report.json").write_text(text)
        (notice,) = publish_files(tmp_path, COMPRESS_PLAN, {"report.json": "new"})
    assert "report.json.backup-2" in notice
    assert read_files(tmp_path) == {
        "report.json": "new",
        "report.json.backup-1": "first",
        "report.json.backup-2": "second",
    }


@pytest.mark.parametrize("name", ["report.json", "report.html", "model.pt2", "model.onnx"])
def test_export_to_another_directory_refuses_each_existing_output(tmp_path, name):
    (tmp_path / name).symlink_to("dangling")
    with pytest.raises(InputError, match=f"{name} exists"):
        require_no_conflicts(tmp_path, output_plans.plan_run_export(Settings(), is_in_place=False))


def test_later_stage_updates_only_unchanged_state(tmp_path):
    publish_files(tmp_path, output_plans.CUT, {"model.pt2": "cut"})
    plan = output_plans.plan_run_export(Settings(), is_in_place=True)
    require_no_conflicts(tmp_path, plan)
    (tmp_path / "model.pt2").write_text("user")
    with pytest.raises(InputError, match="model.pt2 exists"):
        require_no_conflicts(tmp_path, plan)


def test_exported_model_is_not_attributed_to_the_run(tmp_path):
    publish_files(tmp_path, COMPRESS_PLAN, {"model.onnx": "cut", "report.json": "report"})
    publish_files(tmp_path, output_plans.MODEL_EXPORT, {"model.onnx": "uncut"})
    manifest = run_directory.read_manifest(tmp_path)
    manifest.require_unchanged(["report.json"], "")
    with pytest.raises(InputError, match="model.onnx has changed"):
        manifest.require_unchanged(["model.onnx"], "")


def test_failure_between_two_moves_leaves_both_generations_recorded(tmp_path, monkeypatch):
    names, replace = ("dense.onnx", "model.onnx"), Path.replace
    publish_files(tmp_path, COMPRESS_PLAN, dict.fromkeys(names, "old"))

    def replace_except_model(path, target):
        if path.name == "model.onnx":
            raise OSError
        return replace(path, target)

    monkeypatch.setattr(Path, "replace", replace_except_model)
    with pytest.raises(OSError):
        publish_files(tmp_path, COMPRESS_PLAN, dict.fromkeys(names, "new"))
    assert read_files(tmp_path) == {"dense.onnx": "new", "model.onnx": "old"}
    assert all(map(run_directory.read_manifest(tmp_path).is_unchanged, names))


def test_manifest_cannot_name_a_file_in_another_directory(tmp_path):
    publish_files(tmp_path, COMPRESS_PLAN, {"model.onnx": "model"})
    path = tmp_path / MANIFEST_FILENAME
    path.write_text(path.read_text().replace("model.onnx", "../model.onnx"))
    with pytest.raises(InputError, match="damaged"):
        require_no_conflicts(tmp_path, COMPRESS_PLAN)


def test_changed_measurements_are_not_reused(tmp_path):
    publish_files(tmp_path, COMPRESS_PLAN, {"decisions.json": '{"machine": "a"}'})
    assert run_directory.read_decisions(tmp_path) == {"machine": "a"}
    (tmp_path / "decisions.json").write_text('{"machine": "b"}')
    assert run_directory.read_decisions(tmp_path) is None


@pytest.mark.parametrize("fixture", ["finished_sizes", "finished_int8", "awaiting_cut_gathers"])
def test_directory_without_manifest_is_overwritten(tmp_path, fixture):
    shutil.copytree(FIXTURES / fixture / "run", tmp_path, dirs_exist_ok=True)
    user_files = dict.fromkeys(["model-3x.onnx", "model.pt2", "config.toml"], "user")
    for name, text in user_files.items():
        (tmp_path / name).write_text(text)
    publish_files(tmp_path, COMPRESS_PLAN, {"model.onnx": "new"})
    assert read_files(tmp_path) == user_files | {"model.onnx": "new"}


def test_replaced_model_is_detected_without_manifest(tmp_path):
    shutil.copytree(FIXTURES / "finished/run", tmp_path, dirs_exist_ok=True)
    shutil.copy(tmp_path / "dense.onnx", tmp_path / "model.onnx")
    manifest = run_directory.read_manifest(tmp_path)
    assert manifest.is_unchanged("dense.onnx")
    assert not manifest.is_unchanged("model.onnx")


def test_single_file_needs_the_lock_and_overwrite(tmp_path):
    def write_table(overwrite):
        with stage_single_file(tmp_path / "table.json", overwrite) as staged:
            staged.write_text("new")

    (tmp_path / "table.json").write_text("old")
    with pytest.raises(InputError, match="exists"):
        write_table(overwrite=False)
    with lock_directory(tmp_path), pytest.raises(InputError, match="another run"):
        write_table(overwrite=True)
    write_table(overwrite=True)
    assert read_files(tmp_path) == {"table.json": "new"}


def test_non_utf8_output_directory_is_refused(tmp_path):
    with pytest.raises(InputError, match="not UTF-8"):
        require_no_conflicts(tmp_path / os.fsdecode(b"caf\xe9"), COMPRESS_PLAN)


def test_report_with_the_same_top_level_keys_is_not_attributed_to_a_run(tmp_path):
    text = '{"format": 1, "goal": 1, "dense": 1, "model": "mine", "settings": {}}'
    (tmp_path / "report.json").write_text(text)
    assert not run_directory.read_manifest(tmp_path).entries

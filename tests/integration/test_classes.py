"""`--classes`, on a model with three classes and data with two."""

import json
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch

from tests.support.project import run_command, run_expecting_input_error, run_for_report

OPTIONS = "net.py:mlp --data subset.npz --test subset.npz --macs 0.5 --epochs 1"


@pytest.fixture
def subset(project):
    with np.load("large.npz") as data:
        is_present = data["y"] != 1
        x, y = data["x"][is_present][:600].astype(np.float32), data["y"][is_present][:600]
    np.savez("subset.npz", x=x, y=y)
    return x, y


def run_file(path, x):
    return onnxruntime.InferenceSession(path).run(None, {"input": x})[0]


@pytest.mark.usefixtures("subset")
@pytest.mark.parametrize("model", ["mlp", "untrained"])
def test_absent_classes_require_classes_option(model):
    message = run_expecting_input_error(f"compress {OPTIONS.replace('mlp', model)}")
    assert "2 of the model's 3 classes" in message
    assert "--classes present" in message
    assert "--classes all" in message


@pytest.mark.usefixtures("subset")
@pytest.mark.parametrize(
    ("options", "expected"),
    [("--val small.npz", "val data, label 1"), ("--label-column none", "needs training data with")],
)
def test_inapplicable_choice_is_refused(options, expected):
    assert expected in run_expecting_input_error(f"compress {OPTIONS} --classes present {options}")


def test_present_classes_pass_through_every_stage(subset):
    x, y = subset
    assert (
        run_command(f"train {OPTIONS} --classes present --teacher net.py:mlp -o run").exit_code == 0
    )
    assert run_command("cut run").exit_code == 0
    score = run_for_report("export run")["scores"]["test"]

    metadata = onnxruntime.InferenceSession("run/model.onnx").get_modelmeta().custom_metadata_map
    assert json.loads(metadata["gatecut.labels"]) == ["0", "2"]
    assert torch.export.load(Path("run/model.pt2")).module()(torch.tensor(x)).shape == (600, 2)
    results = run_for_report("bench run/dense.onnx run/model.onnx --data subset.npz")
    for result, key in zip(results, ("dense", "value"), strict=True):
        outputs = run_file(result["file"], x)
        assert outputs.shape == (600, 2)
        expected = 100 * np.mean(2 * outputs.argmax(1) == y)
        assert 90 < score[key] == result["value"] == pytest.approx(expected)


def test_all_classes_are_kept(subset):
    report = run_for_report(f"compress {OPTIONS} --classes all")
    assert report["scores"]["test"]["metric"] == "adjusted accuracy"
    with np.load("small.npz") as data:
        absent = data["x"][data["y"] == 1].astype(np.float32)
    assert np.mean(run_file("run/model.onnx", absent).argmax(1) == 1) > 0.8


def test_one_hot_labels_are_accepted_after_classes_are_removed(subset):
    x, y = subset
    np.savez("one_hot.npz", x=x, y=np.eye(3)[y])
    score = run_for_report(f"compress {OPTIONS} --classes present")["scores"]["test"]
    (result,) = run_for_report("bench run/model.onnx --data one_hot.npz")
    assert (result["metric"], result["value"]) == ("accuracy", score["value"])
    report = run_for_report("compress run/model.pt2 --data one_hot.npz --macs 0.5 --epochs 1 -o b")
    assert report["scores"]["val"]["metric"] == "accuracy"

"""Tasks beyond classification, and the accuracy goal, through the Python API."""

from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import compressor
from compressor.core.task_registry import TASKS
from compressor.tasks.task import Task
from exporters.accuracy import MeanMetric
from tests.support.project import run_for_report

pytestmark = pytest.mark.usefixtures("project")


def fit_model(model, compute_loss):
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(100):
        optimizer.zero_grad()
        compute_loss(model).backward()
        optimizer.step()
    return model


def test_segmenter_is_scored_by_iou_and_ignores_void_pixels():
    x = torch.randn(200, 3, 6, 6)
    masks = x.argmax(1)
    model = nn.Sequential(nn.Conv2d(3, 32, 1), nn.ReLU(), nn.Conv2d(32, 3, 1))
    fit_model(model, lambda m: F.cross_entropy(m(x), masks))
    masks[:, 0] = 255
    result = compressor.compress(model, (x, masks), test=(x[:1], masks[:1]), macs=0.5, epochs=5)
    predicted, expected = result.model(x[:1]).argmax(1)[0, 1:], masks[0, 1:]
    class_ious = [
        ((predicted == c) & (expected == c)).sum() / ((predicted == c) | (expected == c)).sum()
        for c in range(3)
    ]
    score = result.report["scores"]["test"]
    assert (score["metric"], score["value"]) == (
        "mean IoU",
        pytest.approx(100 * sum(class_ious) / 3),
    )
    assert result.report["scores"]["val"]["value"] > 85


class Detector(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.box, self.kind = nn.Linear(8, 64), nn.Linear(64, 4), nn.Linear(64, 2)

    def forward(self, x):
        features = self.body(x).relu()
        return {"box": self.box(features), "kind": self.kind(features)}


def test_dict_output_with_custom_loss_and_metric():
    def compute_loss(output, target):
        return F.l1_loss(output["box"], target["box"]) + F.cross_entropy(
            output["kind"], target["kind"]
        )

    def score_boxes(output, target):
        return 100.0 * ((output["box"] - target["box"]).abs().max(1).values < 0.4)

    x = torch.randn(400, 8)
    targets = {"box": x[:, :4], "kind": (x[:, 4] > 0).long()}
    model = fit_model(Detector(), lambda m: compute_loss(m(x), targets))
    data = [(x[i], {key: value[i] for key, value in targets.items()}) for i in range(400)]
    result = compressor.compress(
        model, data, test=data, loss=compute_loss, metric=score_boxes, macs=0.5, epochs=9
    )
    score = result.report["scores"]["test"]
    assert score["metric"] == "score_boxes"
    assert 80 < score["value"] == pytest.approx(score_boxes(result.model(x), targets).mean().item())


def test_regression_is_scored_by_r_squared_of_test_data():
    x = torch.randn(400, 8)
    y = x[:, 0] + 0.3 * torch.randn(400)
    model = nn.Sequential(nn.Linear(8, 64), nn.ReLU(), nn.Linear(64, 1))
    fit_model(model, lambda m: F.mse_loss(m(x)[:, 0], x[:, 0]))
    test_x, test_y = x[y.abs() < 1], y[y.abs() < 1]
    result = compressor.compress(model, (x, y), test=(test_x, test_y), macs=0.5, epochs=5)
    expected = 1 - F.mse_loss(result.model(test_x)[:, 0], test_y) / test_y.var(correction=0)
    score = result.report["scores"]["test"]
    assert score["metric"] == "R²"
    assert 60 < score["value"] == pytest.approx(100 * expected.item(), abs=0.01)


@pytest.mark.parametrize("is_lazy", [False, True])
@pytest.mark.parametrize("field", [0, 1], ids=["input", "label"])
def test_nan_in_validation_data_is_refused_before_training(field, is_lazy):
    x = torch.randn(300, 8)
    val = (x.clone(), x[:, :1].clone())
    val[field][123, 0] = torch.nan
    val = list(zip(*val, strict=True)) if is_lazy else val
    with pytest.raises(compressor.InputError, match=r"val data.* NaN"):
        compressor.compress(nn.Linear(8, 1), (x, x[:, :1]), val=val, max_drop=1, epochs=1)


class NegativeAbsoluteError(MeanMetric):
    name = "negative absolute error"

    def score_examples(self, predicted, expected):
        return -(predicted - expected).abs().mean(1)


class MedianRegression(Task):
    def select_metric(self, is_labeled):
        return NegativeAbsoluteError()

    def compute_label_loss(self, outputs, labels):
        return F.l1_loss(self.predict(outputs), labels)


@pytest.fixture
def external_task():
    compressor.register_task("median", MedianRegression)
    yield "median"
    del TASKS["median"]


def test_external_task_runs_through_compress(external_task):
    x = torch.randn(200, 8)
    model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 2))
    data = x, x[:, :2]
    result = compressor.compress(model, data, test=data, task=external_task, macs=0.5, epochs=1)
    score = result.report["scores"]["test"]
    assert score["metric"] == "negative absolute error"
    assert score["value"] == pytest.approx(-F.l1_loss(result.model(x), x[:, :2]).item())


def test_run_without_training_steps_adds_note():
    report = run_for_report("compress net.py:mlp --data small.npz --macs 0.5 --time 0.000001s")
    assert any("nothing was learned" in note for note in report["notes"])


def test_language_model_is_scored_on_the_next_token():
    config = transformers.GPT2Config(vocab_size=12, n_embd=32, n_layer=1, n_head=4, use_cache=False)
    ids = (torch.arange(8) + torch.randint(12, (100, 1))) % 12
    model = fit_model(
        transformers.GPT2LMHeadModel(config), lambda m: m(ids[:20], labels=ids[:20]).loss
    )
    result = compressor.compress(model, {"input_ids": ids, "labels": ids}, macs=0.6, epochs=10)
    score = result.report["scores"]["val"]
    assert (score["metric"], score["dense"] > 95) == ("next-token accuracy", True)
    assert score["value"] > 80


def test_default_goal_holds_on_test_data():
    command = "compress net.py:wide --data large.npz --val large.npz --test small.npz --epochs 3"
    report = run_for_report(f"{command} --batch 64")
    assert (report["goal"]["name"], report["goal"]["asked"]) == ("max_drop", 1)
    assert report["scores"]["val"]["drop_bound"] <= 1
    assert report["scores"]["test"]["drop"] <= 1
    assert report["model"]["macs"] < report["dense"]["macs"] / 4


def test_small_validation_split_misses_max_drop():
    report = run_for_report(
        "compress net.py:mlp --data small.npz --max-drop 0.01 --epochs 1", status=3
    )
    assert not report["goal"]["met"]
    assert Path("run/model.onnx").exists()


def test_attached_gates_train_in_custom_loop():
    x = torch.randn(256, 8)
    y = x[:, :3].argmax(1)
    model = nn.Sequential(nn.Linear(8, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Linear(64, 3))
    gated = compressor.attach_gates(model, x[:2], macs=0.25, steps=100)
    fit_model(gated.train(), lambda m: F.cross_entropy(m(x), y) + m.penalty())
    assert gated.penalty().item() == pytest.approx(1, abs=0.35)
    small = compressor.cut(gated)
    torch.testing.assert_close(small(x), gated.eval()(x), atol=1e-4, rtol=1e-4)
    assert small.get_parameter("body.0.weight").shape == (16, 8)
    fit_model(small.train(), lambda m: F.cross_entropy(m(x), y))
    assert (small.eval()(x).argmax(1) == y).float().mean() > 0.97


def test_validation_data_with_only_ignored_labels_is_refused_before_training():
    model, x = nn.Linear(8, 3), torch.randn(60, 8)
    train, val = (x, model(x).argmax(1)), (x, torch.full([60], -100))
    with pytest.raises(compressor.InputError, match="every label in the val data is -100"):
        compressor.compress(model, train, val=val, max_drop=1, epochs=1)

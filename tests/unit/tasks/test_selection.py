import pytest
import torch
import torch.nn.functional as F

from compressor.tasks.scoring import score_outputs
from compressor.tasks.selection import infer_task
from compressor.tasks.task import TaskSample
from compressor.tasks.task_data import LabelTransform
from exporters.errors import InputError

SCORES = torch.linspace(-4, 4, 40)[:, None]
BINARY = (SCORES > 0).float()
CLASSES = torch.arange(40) % 4
LOGITS = 3.0 * F.one_hot(CLASSES) - 1


def score_labels(output, labels, name=None, class_indices=()):
    outputs = {"output": output}
    task = infer_task(TaskSample({}, outputs, labels), name)
    labels = LabelTransform(task, output.shape, class_indices, "val")({}, labels)
    scores = score_outputs(task, outputs, outputs, labels)
    return scores.metric.name, round(scores.value)


@pytest.mark.parametrize(
    ("output", "labels"),
    [
        (LOGITS, CLASSES.float()),
        (LOGITS, CLASSES.float()[:, None]),
        (LOGITS, F.one_hot(CLASSES).float()),
        (LOGITS.softmax(1), F.one_hot(CLASSES)),
        (SCORES, BINARY),
        (SCORES[:, 0], BINARY[:, 0].bool()),
        (SCORES.sigmoid(), BINARY[:, 0]),
    ],
)
def test_class_labels_of_any_dtype_select_classification(output, labels):
    assert score_labels(output, labels) == ("accuracy", 100)


@pytest.mark.parametrize(
    ("output", "labels"),
    [(BINARY + 0.001 * SCORES, BINARY), (CLASSES[:, None].float(), CLASSES), (LOGITS, LOGITS)],
)
def test_numeric_targets_select_regression(output, labels):
    assert score_labels(output, labels) == ("R²", 100)


@pytest.mark.parametrize(
    ("labels", "name", "message"),
    [
        (CLASSES + 0.5, None, "float32 do not fit .* --task"),
        (CLASSES + 0.5, "classification", "float label 0.5 is no class index"),
        (CLASSES / CLASSES, None, "NaN"),
        (CLASSES + 1, None, "val data, label 4 is out of range for 4 classes"),
        (torch.ones(40, 4).long(), None, "multi-label"),
    ],
)
def test_invalid_labels_are_diagnosed(labels, name, message):
    with pytest.raises(InputError, match=message):
        score_labels(LOGITS, labels, name)


def test_labels_are_renumbered_to_remaining_outputs():
    kept = [1, 5, 6, 9]
    labels = torch.tensor(kept)[CLASSES]
    assert score_labels(LOGITS, labels, class_indices=kept) == ("accuracy", 100)
    assert score_labels(LOGITS, F.one_hot(labels), class_indices=kept) == ("accuracy", 100)
    with pytest.raises(InputError, match="label 0 is of no class that --classes present keeps"):
        score_labels(LOGITS, CLASSES, class_indices=kept)


def test_ignored_examples_are_not_scored():
    assert score_labels(LOGITS, CLASSES.masked_fill(CLASSES == 0, -100)) == ("accuracy", 100)

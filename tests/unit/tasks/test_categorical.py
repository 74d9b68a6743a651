import pytest
import torch
import torch.nn.functional as F

from compressor.tasks.scoring import score_outputs
from compressor.tasks.task import TaskSpec, create_task


def create_classifier(**fields):
    return create_task(TaskSpec("classification", "output", **fields))


def encode_predictions(classes):
    return {"output": F.one_hot(torch.as_tensor(classes), 3).float()}


def test_final_softmax_is_not_applied_twice():
    student, dense, labels = torch.randn(9, 4), torch.randn(9, 4), torch.arange(9) % 4
    expected = create_classifier().compute_loss({"output": student}, {"output": dense}, labels)
    actual = create_classifier(is_probability=True).compute_loss(
        {"output": student.softmax(1)}, {"output": dense.softmax(1)}, labels
    )
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("is_probability", [False, True])
def test_label_loss_has_no_gradient_for_absent_classes(is_probability):
    logits, labels = torch.randn(8, 4, requires_grad=True), torch.arange(8) % 2
    task = create_classifier(is_probability=is_probability, absent_classes=(2, 3))
    loss = task.compute_label_loss(
        {"output": logits.softmax(1) if is_probability else logits}, labels
    )
    torch.testing.assert_close(loss, F.cross_entropy(logits[:, :2], labels))
    assert torch.autograd.grad(loss, logits)[0][:, 2:].abs().max() < 1e-6


@pytest.mark.parametrize(
    ("predicted", "expected"), [([0, 1, 0, 1], 50), ([2, 1, 0, 1], 50), ([2, 2, 2, 1], 25)]
)
def test_not_predicting_absent_classes_does_not_raise_score(predicted, expected):
    task, labels = create_classifier(absent_classes=(2,)), torch.tensor([0, 1, 0, 1])
    dense = encode_predictions([0, 1, 2, 2])
    assert score_outputs(task, encode_predictions(predicted), dense, labels).value == expected


@pytest.mark.parametrize(("lost_count", "meets_goal"), [(2, True), (15, False)])
def test_class_collapse_raises_drop_bound(lost_count, meets_goal):
    labels = torch.cat([torch.full([30], 2), torch.arange(10_000) % 2])
    dense = encode_predictions(labels)
    outputs = encode_predictions(labels * (torch.arange(len(labels)) >= lost_count))
    before, after = (score_outputs(create_classifier(), y, dense, labels) for y in (dense, outputs))
    assert after.compare(before).drop_bound < 1
    assert (after.compute_drop_bound(before) <= 1) == meets_goal

"""What every registered task, and each of its metrics, must satisfy."""

import json
import math
from dataclasses import replace

import pytest
import torch

from compressor.core.task_registry import TASKS
from compressor.tasks.scoring import Scores, score_outputs
from compressor.tasks.selection import infer_task
from compressor.tasks.task import TaskSample, TaskSpec, create_task

BATCH_SIZE = 24
TOKENS = torch.arange(BATCH_SIZE * 5).reshape(BATCH_SIZE, 5) % 7
CASES = {
    "regression": ([2], lambda output: output + 0.1 * torch.randn_like(output)),
    "classification": ([4], lambda output: output.argmax(1)),
    "segmentation": ([3, 4, 4], lambda output: output.argmax(1)),
    "embedding": ([32], lambda output: None),
    "language-model": ([5, 7], lambda output: TOKENS),
}
"""For each task: the output shape of one example, and the labels for a batch of outputs."""


@pytest.fixture(params=list(TASKS))
def task_name(request):
    return request.param


@pytest.fixture(params=["labeled", "unlabeled", "absent class"])
def case(request, task_name):
    """The task, the dense model's outputs, and the prepared labels."""
    sample = create_sample(task_name)
    task = infer_task(sample, task_name)
    if request.param == "unlabeled":
        return task, sample.outputs, None
    labels = task.prepare_labels(sample.inputs, sample.labels)
    if request.param == "absent class" and task.has_classes:
        task, labels = create_task(replace(task.spec, absent_classes=(2,))), labels.clamp_max(1)
    return task, sample.outputs, labels


def create_sample(task_name):
    shape, create_labels = CASES[task_name]
    outputs = {"scores": torch.randn(BATCH_SIZE, *shape), "other": torch.randn(BATCH_SIZE, 3)}
    return TaskSample({"input": TOKENS}, outputs, create_labels(outputs["scores"]))


def add_noise(outputs):
    return {name: (y + torch.randn_like(y)).requires_grad_() for name, y in outputs.items()}


def test_task_is_inferred_from_its_sample(task_name):
    assert infer_task(create_sample(task_name)).spec.name == task_name


def test_spec_survives_json(case):
    spec = case[0].spec
    assert TaskSpec.from_record(json.loads(json.dumps(spec.to_record()))) == spec


def test_losses_are_differentiable_in_every_output(case):
    task, dense, labels = case
    outputs = add_noise(dense)
    for loss in (task.compute_loss(outputs, dense, labels), task.compute_fisher_loss(outputs)):
        gradients = torch.autograd.grad(loss, list(outputs.values()))
        assert all(gradient.isfinite().all() and gradient.any() for gradient in gradients)


def test_dense_outputs_minimize_distillation_loss(case):
    task, dense, _ = case
    assert task.compute_loss(dense, dense, None) == pytest.approx(0, abs=1e-6)
    assert task.compute_loss(add_noise(dense), dense, None) > 0.1


def test_training_methods_never_read_tensors_on_host(case):
    task, dense, labels = case
    dense = {name: y.to("meta") for name, y in dense.items()}
    labels = None if labels is None else labels.to("meta")
    assert task.compute_loss(dense, dense, labels).is_meta
    assert task.compute_fisher_loss(dense).is_meta
    assert all(task.compute_reward(dense, dense, labels, x).is_meta for x in (True, False))


@pytest.mark.parametrize("is_sampled", [True, False])
def test_reward_is_one_fraction_per_example(case, is_sampled):
    task, dense, labels = case
    rewards = task.compute_reward(add_noise(dense), dense, labels, is_sampled)
    assert rewards.shape == (BATCH_SIZE,)
    assert ((rewards >= 0) & (rewards <= 1)).all()


@torch.no_grad()
def test_score_is_independent_of_batching(case):
    task, dense, labels = case
    outputs = add_noise(dense)

    def score_rows(rows):
        selected = [{name: y[rows] for name, y in side.items()} for side in (outputs, dense)]
        return score_outputs(task, *selected, None if labels is None else labels[rows])

    parts = Scores.concatenate([score_rows(slice(0, 1)), score_rows(slice(1, None))])
    assert len(parts) == BATCH_SIZE
    assert parts.value == pytest.approx(score_rows(slice(None)).value)


@torch.no_grad()
def test_comparison_is_consistent(case):
    task, dense, labels = case
    before, after = (score_outputs(task, y, dense, labels) for y in (dense, add_noise(dense)))
    accuracy = after.compare(before)
    assert accuracy.value == pytest.approx(after.value)
    assert accuracy.drop == pytest.approx(before.value - after.value)
    assert accuracy.interval[0] < accuracy.value < accuracy.interval[1]
    assert accuracy.drop_interval[0] < accuracy.drop < accuracy.drop_bound
    assert accuracy.drop_bound < accuracy.drop_interval[1]


def test_dense_model_agrees_with_itself(case):
    task, dense, _ = case
    assert score_outputs(task, dense, dense, None).value == pytest.approx(100)


def test_nan_output_meets_no_bound(case):
    task, dense, labels = case
    outputs = dense | {"scores": dense["scores"].index_fill(0, torch.tensor(0), math.nan)}
    before, after = (score_outputs(task, y, dense, labels) for y in (dense, outputs))
    assert math.isnan(after.compute_drop_bound(before))

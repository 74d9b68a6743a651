import pytest
import torch

from compressor.tasks.task import TaskSpec, create_task

INPUTS = {"ids": torch.tensor([[4, 5, 6, 0]]), "attention_mask": torch.tensor([[1, 1, 1, 0]])}


@pytest.mark.parametrize("labels", [None, [[4, 5, 6, -100]], [[5, 6, -100, -100]]])
def test_labels_are_shifted_exactly_once(labels):
    task = create_task(TaskSpec("language-model", "logits"))
    assert task.prepare_labels(INPUTS, labels and torch.tensor(labels)).tolist() == [
        [5, 6, -100, -100]
    ]


def test_classification_does_not_shift_labels():
    task = create_task(TaskSpec("classification", "logits"))
    assert task.prepare_labels(INPUTS, INPUTS["ids"]).tolist() == [[4, 5, 6, 0]]

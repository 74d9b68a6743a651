import pytest
import torch
from torch import nn

from compressor.tasks.task import TaskSpec, create_task
from compressor.training.objective import Objective
from compressor.training.precision import Precision
from compressor.training.teacher import Teacher
from compressor.training.vid import Distiller
from tests.support.small_networks import INPUT_WIDTH, analyze_module


class ThresholdedScores(nn.Linear):
    def __init__(self, threshold):
        super().__init__(INPUT_WIDTH, 3)
        self.threshold = threshold

    def forward(self, input):
        scores = super().forward(input)
        return scores, scores[scores[:, 0] > self.threshold]


@pytest.mark.parametrize("threshold", [0.0, 1e9], ids=["unequal lengths", "empty"])
def test_loss_omits_outputs_that_cannot_be_compared(threshold):
    dense, student = ThresholdedScores(threshold), ThresholdedScores(threshold)
    x = torch.randn(64, INPUT_WIDTH)
    student.bias.data += 1
    task, names = create_task(TaskSpec("regression", "output_0")), ["output_0", "output_1"]
    teacher = Teacher(analyze_module(dense).network, Precision(), names, [])
    objective = Objective(task, Precision(), teacher, Distiller([], True), "logits")
    loss = objective(analyze_module(student).network, ({"input": x}, None))
    expected = task.compute_loss({"output_0": student(x)[0]}, {"output_0": dense(x)[0]}, None)
    torch.testing.assert_close(loss, expected)

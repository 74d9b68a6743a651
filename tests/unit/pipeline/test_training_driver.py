"""Each strategy, resumed from a checkpoint in any of its stages, gives the same weights."""

import io
from pathlib import Path

import pytest
import torch
from torch import nn

from compressor.core.interrupts import InterruptHandler
from compressor.core.job import Job
from compressor.core.progress import ignore_progress
from compressor.pipeline.preparation import prepare_run
from compressor.pipeline.training_driver import TrainingDriver
from compressor.storage.codec import decode, encode
from compressor.training.distributed import DistributedContext
from tests.support.small_networks import INPUT_WIDTH, create_mlp


class InMemoryRun:
    """Saves a checkpoint before the second step of every training phase."""

    output_directory = Path("absent")

    def __init__(self, checkpoint=None):
        self.checkpoint, self.checkpoints, self.interrupts = checkpoint, [], InterruptHandler()

    def restore(self, identity, resume, notify):
        return self.checkpoint and decode(
            torch.load(io.BytesIO(self.checkpoint), weights_only=True)
        )

    def save_checkpoint_if_due(self, create_checkpoint):
        if (contents := create_checkpoint())["trainer"].phase.step_count == 1:
            self.save(contents)

    def save(self, contents):
        torch.save(encode(contents), buffer := io.BytesIO())
        self.checkpoints.append(buffer.getvalue())


def finish_training(model, data, options, run):
    job = Job.from_options({"model": model, "data": data, "epochs": 6, "train_batch": 8} | options)
    prepared = prepare_run(job, None, ignore_progress)
    arguments = prepared.task_data, run, DistributedContext(), ignore_progress, prepared
    return TrainingDriver(prepared.state, *arguments).finish()


@pytest.mark.parametrize(
    ("options", "phase_count"),
    [
        ({"params": 0.3, "factorise": False}, 3),  # channels, flattened features, recovery
        ({"params": 0.3, "unstructured": True, "from_scratch": True}, 3),
        ({"penalty": 0.01}, 2),
    ],
    ids=["size", "unstructured", "penalty"],
)
def test_resumed_training_equals_uninterrupted_training(options, phase_count):
    layers = nn.Conv1d(2, 12, 3), nn.ReLU(), nn.Flatten(), nn.Linear(48, 12), nn.ReLU()
    model = nn.Sequential(*layers, nn.Linear(12, 3))
    x = torch.randn(100, 2, 6)
    data = torch.utils.data.TensorDataset(x, model(x).argmax(1))
    options = options | {"allow_chance": True}
    expected = finish_training(model, data, options, run := InMemoryRun())
    assert len(run.checkpoints) == phase_count + 1
    for checkpoint in run.checkpoints:
        state = finish_training(model, data, options, InMemoryRun(checkpoint))
        tensors = state.network.get_tensors()
        torch.testing.assert_close(tensors, expected.network.get_tensors(), rtol=0, atol=0)
        assert state.record.rounds == expected.record.rounds
        assert state.record.step_count == expected.record.step_count > 0


def test_distillation_continues_after_its_gather_is_removed():
    """The kept layer's frozen outputs get a gather, which is the default feature tap."""
    model, options = create_mlp(64, 64, 4), {"params": 0.7, "keep": "4", "epochs": 1}
    state = finish_training(model, torch.randn(100, INPUT_WIDTH), options, InMemoryRun())
    assert "features_of_linear_3" not in state.network.get_tensors()
    assert state.network.get_tensors()["4.weight"].shape[0] == 4

from collections import Counter

import torch

from compressor.training.budget import TrainingBudget
from compressor.training.echo import ECHO_COUNT, ECHO_DELAY, echo_batches
from compressor.training.precision import Precision
from compressor.training.teacher import Teacher
from tests.support.small_networks import INPUT_WIDTH, analyze_module, create_mlp
from tests.support.trainers import BATCH_SIZE, create_test_trainer


class StepCountingBudget(TrainingBudget):
    """A budget in seconds, on which each step takes one second."""

    @property
    def elapsed(self):
        return self._example_count / BATCH_SIZE


def test_only_batches_that_miss_teacher_cache_are_repeated():
    teacher = Teacher(analyze_module(create_mlp(4)).network, Precision(), ["output"], [])
    batches = [({"input": torch.randn(4, INPUT_WIDTH)}, index) for index in range(40)]

    def run_epoch():
        return [index for x, index in echo_batches(iter(batches), teacher) if teacher(x)]

    use_counts = Counter(run_epoch())
    assert {use_counts[i] for i in range(40 - ECHO_COUNT * ECHO_DELAY)} == {1 + ECHO_COUNT}
    assert run_epoch() == list(range(40))


def test_timed_recovery_repeats_batches():
    x, y = torch.randn(4096, INPUT_WIDTH), torch.arange(4096) % 5
    trainer, analysis = create_test_trainer(create_mlp(4), x, y, step_count=1)
    trainer.objective.teacher.uses_cache = True
    trainer.budget = StepCountingBudget(seconds=38, examples=None)
    trainer.train(analysis.network, "Recovering", until=1, decay=True)
    # 8 batches are used once, the next 8 are followed by one repeat, and later ones by two.
    assert (trainer.step_count, trainer.batches.position.batch_count) == (38, 21)

"""Find the model's classes that the training labels do not contain."""

import itertools
import math
from dataclasses import dataclass

import torch
from torch import Tensor

from compressor.tasks.categorical import CategoricalTask
from compressor.tasks.task_data import TaskData
from compressor.tasks.validation import iterate_labels

SIGNIFICANCE = 1e-3
TAIL_STANDARD_ERRORS = 4


@dataclass(frozen=True)
class ClassCoverage:
    counts: Tensor
    """[class]: the number of examples that contain each class."""

    @property
    def present(self) -> list[int]:
        return self.counts.nonzero()[:, 0].tolist()

    @property
    def absent(self) -> list[int]:
        return (self.counts == 0).nonzero()[:, 0].tolist()

    def describe(self) -> str:
        return f"the data has {len(self.present)} of the model's {len(self.counts)} classes"

    def is_explained_by_sampling(self) -> bool:
        """Return whether a random sample of all classes could plausibly miss this many."""
        return self._fits_uniform_classes() or len(self.absent) <= self._bound_unseen_tail()

    def _fits_uniform_classes(self) -> bool:
        """n draws hit at most k of c equally frequent classes with probability ≤ C(c, k) (k/c)ⁿ."""
        class_count, present_count = len(self.counts), max(len(self.present), 1)
        log_bound = math.log(math.comb(class_count, present_count))
        log_bound += int(self.counts.sum()) * math.log(present_count / class_count)
        return log_bound > math.log(SIGNIFICANCE)

    def _bound_unseen_tail(self) -> float:
        """Bound the number of rare classes missed, by Chao's estimate from those seen 1-2 times."""
        singletons, doubletons = (int((self.counts == count).sum()) for count in (1, 2))
        estimate = singletons * (singletons - 1) / (2 * (doubletons + 1))
        variance = estimate + estimate**2 * (4 / max(singletons, 1) + 1 / (doubletons + 1))
        # With few singletons the estimate is near 0, so also allow one miss for each rare class.
        return max(estimate + TAIL_STANDARD_ERRORS * math.sqrt(variance), singletons + doubletons)


def measure_class_coverage(
    task_data: TaskData, task: CategoricalTask, output_shape: torch.Size
) -> ClassCoverage:
    """Count the classes in `--data`, including its validation slice, until all have occurred."""
    splits, class_count = task_data.splits, task.count_classes(output_shape)
    sources = [splits.train, splits.val] if splits.val_is_slice else [splits.train]
    counts = torch.zeros(class_count, dtype=torch.long)
    for labels in itertools.chain(*(iterate_labels(data, "train") for data in sources)):
        # The tokens or pixels of one example are not independent samples: count each class once.
        indices = task.decode_labels(labels, output_shape).reshape(len(labels), -1)
        keys = indices + class_count * torch.arange(len(indices))[:, None]
        counts += (keys[indices >= 0].unique() % class_count).bincount(minlength=class_count)
        if counts.all():
            break
    return ClassCoverage(counts)

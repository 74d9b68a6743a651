"""Data echoing (Choi et al., 2019): train on recent batches again, whose targets are cached."""

from collections import deque
from collections.abc import Iterator

from compressor.data.dataset import Batch
from compressor.training.teacher import Teacher
from exporters.resizing import get_batch_size

ECHO_COUNT = 2
ECHO_DELAY = 8
"""The number of new batches between two uses of one batch."""
MIN_MISS_FRACTION = 0.5


def echo_batches(batches: Iterator[Batch], teacher: Teacher) -> Iterator[Batch]:
    """Yield `batches`, and repeat up to ECHO_COUNT times those that were new to `teacher`.

    A repeated batch needs neither decoding nor the teacher's forward pass, which together cost as
    much as the step of a pruned student. The caller runs `teacher` on each batch that it receives.
    """
    recent: deque[Batch] = deque(maxlen=ECHO_COUNT * ECHO_DELAY + 1)
    for batch in batches:
        cached_count = len(teacher.cache)
        yield batch
        if len(teacher.cache) - cached_count > MIN_MISS_FRACTION * get_batch_size(batch[0]):
            recent.appendleft(batch)
            yield from list(recent)[ECHO_DELAY::ECHO_DELAY]

"""Track the training budget, in seconds or, for a reproducible run, in examples."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass


@dataclass(frozen=True)
class BudgetSnapshot:
    offset: float
    """Added to the consumed fraction to give `TrainingBudget.progress`."""
    example_count: int
    elapsed_seconds: float


class TrainingBudget:
    """A budget of `examples` if that is given, else of `seconds`. The timer starts at once."""

    def __init__(self, seconds: float, examples: float | None, progress: float = 0.0) -> None:
        self.seconds, self.examples = seconds, examples
        self._start_time: float | None
        self.restore(BudgetSnapshot(progress, example_count=0, elapsed_seconds=0.0))

    @property
    def elapsed(self) -> float:
        """The seconds for which the timer has run."""
        if self._start_time is None:
            return self._elapsed
        return self._elapsed + (time.perf_counter() - self._start_time)

    @property
    def progress(self) -> float:
        """The consumed fraction of the budget; it can exceed 1."""
        if self.examples:
            return self._offset + self._example_count / self.examples
        return self._offset + self.elapsed / self.seconds

    def estimate_total_examples(self) -> float:
        """Return the examples that the whole budget will cover, at the throughput so far."""
        return self.examples or self._example_count * self.seconds / max(self.elapsed, 1e-9)

    def add_examples(self, example_count: int) -> None:
        self._example_count += example_count

    def start_timer(self) -> None:
        self._elapsed, self._start_time = self.elapsed, time.perf_counter()

    @contextmanager
    def pause(self) -> Iterator[None]:
        """Exclude the enclosed work, such as export, profiling or saving, from the budget."""
        was_running = self._start_time is not None
        self._elapsed, self._start_time = self.elapsed, None
        yield
        if was_running:
            self.start_timer()

    def start_next_budget(self) -> None:
        """Subtract 1 from `progress`, for the next of several model sizes."""
        self._offset -= 1

    def create_snapshot(self) -> BudgetSnapshot:
        return BudgetSnapshot(self._offset, self._example_count, self.elapsed)

    def restore(self, snapshot: BudgetSnapshot, is_running: bool = True) -> None:
        self._offset, self._example_count = snapshot.offset, snapshot.example_count
        self._elapsed = snapshot.elapsed_seconds
        self._start_time = time.perf_counter() if is_running else None

"""Defer SIGINT and SIGTERM until a checkpoint can be saved."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


class Interrupted(KeyboardInterrupt):
    def __init__(self, signal_number: int) -> None:
        super().__init__(signal_number)
        self.signal_number = signal_number

    def __str__(self) -> str:
        return signal.Signals(self.signal_number).name


class InterruptHandler:
    def __init__(self) -> None:
        self.pending_signal: int | None = None
        self._is_deferring = False

    @contextmanager
    def install_handlers(self) -> Iterator[None]:
        """Raise `Interrupted` on either signal. Only the main thread can install handlers."""
        is_main_thread = threading.current_thread() is threading.main_thread()
        numbers = [signal.SIGINT, signal.SIGTERM] if is_main_thread else []
        previous = {number: signal.signal(number, self._handle_signal) for number in numbers}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)

    @contextmanager
    def defer(self) -> Iterator[None]:
        """Record a signal in `pending_signal` instead of raising, except for a second SIGINT."""
        self._is_deferring = True
        try:
            yield
        finally:
            self._is_deferring = False
        self.raise_if_pending()

    def raise_if_pending(self) -> None:
        if self.pending_signal:
            raise Interrupted(self.pending_signal)

    def _handle_signal(self, number: int, _frame: Any) -> None:
        if not self._is_deferring or self.pending_signal == number == signal.SIGINT:
            raise Interrupted(number)
        self.pending_signal = number

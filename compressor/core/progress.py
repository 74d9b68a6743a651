"""The callbacks through which a run reports to its caller. Only the command line prints."""

from collections.abc import Callable
from typing import Any

ProgressCallback = Callable[[str, float], None]
"""Receives the current stage and the fraction of the training budget that is spent."""
NoticeCallback = Callable[[str], None]
"""Receives one line for the user, such as the summary of the data that was read."""


def ignore_progress(*_: Any) -> None:
    """The default for both callbacks."""

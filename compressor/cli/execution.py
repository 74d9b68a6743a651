"""Run a command, and turn its result or exception into output and an exit status."""

import logging
import os
import sys
import warnings
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import dataclass
from functools import wraps
from typing import Any, NoReturn

import click

from compressor.core.escaping import escape_control_characters
from compressor.core.interrupts import Interrupted, InterruptHandler
from compressor.core.progress import ProgressCallback
from compressor.core.strict_json import format_strict_json
from exporters.errors import CheckFailed, InputError, summarize_error

EXIT_FAILURE, EXIT_BAD_INPUT, EXIT_GOAL_MISSED = 1, 2, 3
TRACEBACK_VARIABLE = "GATECUT_TRACEBACK"


@dataclass(frozen=True, kw_only=True)
class CommandResult:
    value: Any
    """Printed with `--json`. Otherwise `show(value)` is called, and `message` is printed."""
    show: Callable[[Any], None] | None = None
    message: str | None = None
    missed_goal: str | None = None
    """The description of a goal that the run has missed."""


def handle_command(command: Callable[..., CommandResult]) -> Callable[..., None]:
    """Call `command` with a progress callback and only the options that the user gave."""

    @click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
    @wraps(command)
    def run_command(as_json: bool, **arguments: Any) -> None:
        context = click.get_current_context()
        options = {
            name: value
            for name, value in arguments.items()
            if context.get_parameter_source(name) != click.ParameterSource.DEFAULT
        }
        try:
            with InterruptHandler().install_handlers():
                result = _run_with_progress_bar(lambda progress: command(progress, **options))
            if _is_leader_process():
                if result.missed_goal:
                    print_notice(result.missed_goal)
                _print_result(result, as_json)
        except Interrupted as interrupt:
            hint = " Add --resume to the same command to continue." * ("resume" in arguments)
            _exit_with_message(f"Stopped by {interrupt}.{hint}", 128 + interrupt.signal_number)
        except Exception as error:
            if os.environ.get(TRACEBACK_VARIABLE):
                raise
            _exit_with_message(f"Error: {_describe_error(error)}", _get_exit_status(error))
        if result.missed_goal and _is_leader_process():
            sys.exit(EXIT_GOAL_MISSED)

    return run_command


def print_notice(line: str) -> None:
    if _is_leader_process():
        # Looked up now: the progress bar replaces sys.stderr in order to print above itself.
        print(escape_control_characters(line), file=sys.stderr)


def _run_with_progress_bar(command: Callable[[ProgressCallback], CommandResult]) -> CommandResult:
    from compressor.core.memory import retain_freed_memory
    from compressor.reporting.terminal import show_progress_bar

    if not os.environ.get(TRACEBACK_VARIABLE):
        warnings.simplefilter("ignore")
        logging.disable(logging.CRITICAL)  # torch logs a traceback for errors that it also raises
    # The output of the user's own code must not become part of the JSON on stdout.
    with (
        retain_freed_memory(),
        redirect_stdout(sys.stderr),
        show_progress_bar(_is_leader_process()) as progress,
    ):
        return command(progress)


def _print_result(result: CommandResult, as_json: bool) -> None:
    if as_json:
        click.echo(format_strict_json(result.value))
        return
    if result.show:
        result.show(result.value)
    if result.message:
        click.echo(escape_control_characters(result.message))


def _describe_error(error: Exception) -> str:
    if isinstance(error, InputError | OSError):
        return str(error)
    is_check = isinstance(error, CheckFailed)
    description = str(error) if is_check else f"internal error ({summarize_error(error)})"
    if is_check and error.__cause__ is None:
        return description
    return f"{description}; {TRACEBACK_VARIABLE}=1 shows the traceback"


def _get_exit_status(error: Exception) -> int:
    return EXIT_BAD_INPUT if isinstance(error, InputError) else EXIT_FAILURE


def _exit_with_message(message: str, status: int) -> NoReturn:
    click.echo(escape_control_characters(message), err=True)
    sys.exit(status)


def _is_leader_process() -> bool:
    """Under torchrun, only rank 0 prints results."""
    return os.environ.get("RANK", "0") == "0"

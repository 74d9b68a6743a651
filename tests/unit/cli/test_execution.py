"""How results and errors reach the terminal."""

import os
import subprocess
import sys

import click
import pytest
import torch
from click.testing import CliRunner

from compressor.cli.execution import CommandResult, handle_command, print_notice
from exporters.errors import CheckFailed, InputError, wrap_library_errors


def invoke_command(body):
    command = click.command("test")(handle_command(lambda progress: body()))
    return CliRunner().invoke(command, catch_exceptions=False)


def multiply_mismatched_shapes():
    return torch.ones(2, 3) @ torch.ones(2, 3)


def test_internal_error_is_one_line_unless_the_traceback_is_requested(monkeypatch):
    result = invoke_command(multiply_mismatched_shapes)
    (line,) = result.stderr.strip().splitlines()
    assert result.exit_code == 1
    assert "cannot be multiplied" in line and "GATECUT_TRACEBACK=1" in line
    monkeypatch.setenv("GATECUT_TRACEBACK", "1")
    with pytest.raises(RuntimeError):
        invoke_command(multiply_mismatched_shapes)


def test_control_characters_are_escaped():
    def raise_error():
        print_notice("notice\x9b")
        raise InputError("error\x1b[2J\nline")

    assert invoke_command(raise_error).stderr.split() == [
        r"notice\x9b",
        "Error:",
        r"error\x1b[2J\nline",
    ]
    result = invoke_command(lambda: CommandResult(value=None, message="caf\udce9\x07"))
    assert result.stdout == "caf\\udce9\\x07\n"


def test_library_errors_become_check_failed_and_other_errors_keep_their_type():
    with pytest.raises(CheckFailed, match="cannot be multiplied"), wrap_library_errors():
        multiply_mismatched_shapes()
    with pytest.raises(CheckFailed, match="ValueError"), wrap_library_errors():
        torch.nn.Dropout(2)
    with pytest.raises(LookupError), wrap_library_errors():
        raise LookupError


def test_help_is_readable_in_cp1252_and_does_not_import_torch():
    code = """
import sys
from compressor.cli import main
for name in main.commands:
    main([name, "--help"], standalone_mode=False)
sys.exit("torch" in sys.modules)
"""
    environment = os.environ | {"PYTHONIOENCODING": "cp1252"}
    output = subprocess.check_output([sys.executable, "-c", code], env=environment)
    assert b"--penalty" in output and b"\\u" not in output

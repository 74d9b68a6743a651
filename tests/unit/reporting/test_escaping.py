"""Names from users' files stay plain text in the terminal and in report.html."""

import json
from pathlib import Path

import pytest
import torch

from compressor.core.metadata import ModelMetadata
from compressor.reporting import terminal
from compressor.reporting.html_report import render_report
from compressor.tasks.task import TaskSpec, create_task

NAME = "[/b]<i>\x1b[2J\udcff"
ESCAPED_NAME = r"[/b]<i>\x1b[2J\udcff"
STORED_REPORT = Path(__file__).parents[2] / "compatibility/fixtures/finished/run/report.json"


@pytest.fixture
def report():
    report = json.loads(STORED_REPORT.read_bytes())
    report["scores"]["val"]["classes_lost"] = [dict(name=NAME, examples=9, dense=90, value=80)]
    return report | {"notes": [NAME], "frozen": {NAME: NAME}}


def test_terminal_escapes_names(report, capsys):
    terminal.show_report(report)
    terminal.show_prunable_units(report["model"] | {"families": [], "frozen": report["frozen"]})
    with terminal.show_progress_bar(is_shown=True) as update_bar:
        update_bar(NAME, 0)
    output = "".join(capsys.readouterr())
    assert output.count(ESCAPED_NAME) == 4
    assert "\x1b" not in output


def test_page_escapes_names(report):
    task = create_task(TaskSpec("classification", "output"))
    page = render_report(report, ModelMetadata(), task, {"input": torch.zeros(1, 2)})
    assert page.count(r"[/b]&lt;i&gt;\x1b[2J\udcff") == 4
    assert b"\x1b" not in page.encode()
    assert "\nimport onnxruntime\n" in page

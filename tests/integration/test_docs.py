"""The commands, examples and links in the documentation are valid."""

import re
import shlex
from pathlib import Path

import pytest

from compressor.cli.commands import main
from compressor.core.job import Job

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def extract_code_blocks(language, *pages):
    text = "\n".join(page.read_text("utf-8") for page in pages)
    return re.findall(rf"```{language}\n(.*?)```", text, re.S)


def test_python_examples_run():
    exec("\n".join(extract_code_blocks("python", ROOT / "docs/python.md")), {})
    assert Path("small.onnx").exists()


def test_commands_parse():
    lines = "\n".join(extract_code_blocks("(?:sh|console)", *PAGES)).replace("\\\n", "")
    commands = re.findall(r"^(?:\$ )?gatecut (.*)", lines, re.M)
    assert len(commands) > 8
    for name, *arguments in (shlex.split(command, comments=True) for command in commands):
        main.commands[name].make_context(name, arguments)


@pytest.mark.parametrize("path", sorted(ROOT.glob("models/**/*.toml")), ids=lambda path: path.stem)
def test_recipe_sources_exist(path):
    job = Job.from_config(path, {})
    assert all(Path(source.rpartition(":")[0]).exists() for source in (job.model, job.data))


def test_example_config_parses(tmp_path):
    (tmp_path / "job.toml").write_text(extract_code_blocks("toml", *PAGES)[0])
    assert Job.from_config(tmp_path / "job.toml", {}).settings.training.seconds == 600


def test_link_targets_exist():
    for page in PAGES:
        for target in re.findall(r"\]\(([^)#]+)", page.read_text("utf-8")):
            assert (page.parent / target).exists(), f"{page.name}: {target}"

"""A job: the model, data and settings of one run, from options and a configuration file."""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from compressor.core.config_file import format_config, read_config
from compressor.core.settings import OPTIONS, PROCESS_OPTIONS, Settings, require_known_options
from compressor.core.settings.goal import SIZE_GOALS
from compressor.core.sources import make_absolute, resolve_existing_file
from exporters.errors import InputError

DEFAULT_OUTPUT_DIRECTORY = Path("run")
SOURCE_OPTIONS = ("model", "weights", "data", "val", "test", "teacher", "teacher_weights")
PATH_OPTIONS = (*SOURCE_OPTIONS, "latency_table")
EXCLUSIVE_OPTIONS = ({*SIZE_GOALS}, {"time", "epochs"})
"""An explicit option of one of these groups replaces the whole group in the file."""
ALWAYS_RECORDED_OPTIONS = {
    *("seed", "allow_chance", "batch", "threads", "dynamic_size", "provider", "int8", "opset"),
    *("method", "factorise", "from_scratch", "unstructured", "sampling", "beta", "gamma", "zeta"),
}
"""A file that sets all of these was written by a run."""


@dataclass(frozen=True)
class Job:
    """Models and data are Python objects, or names as on the command line."""

    settings: Settings
    model: Any
    data: Any
    val: Any = None
    test: Any = None
    weights: Any = None
    teacher: Any = None
    teacher_weights: Any = None
    loss: Any = None
    metric: Any = None
    output_directory: Path = DEFAULT_OUTPUT_DIRECTORY
    recorded_options: frozenset[str] = frozenset()
    """The options whose values come from the config.toml of an earlier run."""

    @classmethod
    def from_options(cls, options: dict[str, Any]) -> Self:
        """Create a job from flat `options`."""
        options = dict(options)
        output_directory = options.pop("out", DEFAULT_OUTPUT_DIRECTORY)
        sources = {name: options.pop(name, None) for name in (*SOURCE_OPTIONS, "loss", "metric")}
        settings = Settings.from_options(options)
        if not isinstance(output_directory, str | os.PathLike):
            raise InputError(f"out must be a path, not {output_directory!r}")
        if sources["model"] is None or sources["data"] is None:
            raise InputError("give a MODEL and --data, or a --config that names them")
        if sources["teacher_weights"] and sources["teacher"] is None:
            raise InputError("--teacher-weights needs --teacher")
        return cls(settings, **sources, output_directory=Path(output_directory))

    @classmethod
    def from_config(cls, path: str | os.PathLike[str], overrides: dict[str, Any]) -> Self:
        """Create a job from the TOML file at `path`, with `overrides` taking precedence."""
        stored = _read_job_options(resolve_existing_file(Path(path)))
        replaced = set(overrides).union(
            *(group for group in EXCLUSIVE_OPTIONS if group & overrides.keys())
        )
        retained = {name: value for name, value in stored.items() if name not in replaced}
        is_recorded = stored.keys() >= ALWAYS_RECORDED_OPTIONS
        job = cls.from_options(retained | overrides)
        return replace(job, recorded_options=frozenset(retained)) if is_recorded else job

    @property
    def splits(self) -> dict[str, Any]:
        return {"train": self.data, "val": self.val, "test": self.test}

    def list_source_paths(self) -> list[Path]:
        """List the models, weights and data that are given by name, as if each were a path."""
        sources = (getattr(self, name) for name in SOURCE_OPTIONS)
        return [Path(source) for source in sources if isinstance(source, str | os.PathLike)]

    def to_toml(self) -> str:
        """Format the job with every setting, so that a changed default cannot change a repeat."""
        options = {
            name: os.fspath(source)
            for name in SOURCE_OPTIONS
            if isinstance(source := getattr(self, name), str | os.PathLike)
        } | self.settings.to_options()
        return format_config(
            {
                name: make_absolute(value) if name in PATH_OPTIONS else value
                for name, value in options.items()
                if value not in (None, ()) and name not in PROCESS_OPTIONS
            }
        )


def _read_job_options(path: Path) -> dict[str, Any]:
    """Read the options of a configuration file, resolving paths against its directory."""
    options = read_config(path)
    require_known_options(options, [*SOURCE_OPTIONS, "out", *OPTIONS])
    for name in options.keys() & {*PATH_OPTIONS, "out"}:
        if not isinstance(value := options[name], str):
            raise InputError(f"{name} in {path.name} must be a quoted string, not {value!r}")
        options[name] = path.parent / value if name == "out" else make_absolute(value, path.parent)
    return options

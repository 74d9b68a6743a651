"""Every option, declared once for the command line, the TOML file, Python and the report.

Users give options by flat names. Internally they are grouped into one section for each concern.
"""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import Field, asdict, dataclass, field, fields, replace
from difflib import get_close_matches
from typing import Any, Self, get_type_hints

from compressor.core.settings.data import DataSettings
from compressor.core.settings.deployment import DeploymentSettings
from compressor.core.settings.gates import GateSettings
from compressor.core.settings.goal import GoalSettings
from compressor.core.settings.process import ProcessSettings
from compressor.core.settings.training import TrainingSettings
from compressor.core.settings.transforms import TransformSettings
from exporters.errors import InputError


@dataclass(frozen=True, kw_only=True)
class Settings:
    goal: GoalSettings = field(default_factory=GoalSettings)
    training: TrainingSettings = field(default_factory=TrainingSettings)
    data: DataSettings = field(default_factory=DataSettings)
    deployment: DeploymentSettings = field(default_factory=DeploymentSettings)
    transforms: TransformSettings = field(default_factory=TransformSettings)
    gates: GateSettings = field(default_factory=GateSettings)
    process: ProcessSettings = field(default_factory=ProcessSettings)

    @classmethod
    def from_options(cls, options: Mapping[str, Any]) -> Self:
        """Distribute flat `options` over the sections, and resolve the default of `int8`."""
        require_known_options(options, OPTIONS)
        sections = {}
        for name, section in SECTIONS.items():
            names = options.keys() & {option.name for option in fields(section)}
            sections[name] = section(**{key: options[key] for key in names})
        if (deployment := sections["deployment"]).int8 is None:
            is_default = sections["goal"].primary[0] == "max_drop" and deployment.target.is_cpu
            sections["deployment"] = replace(deployment, int8=is_default)
        return cls(**sections)

    def to_options(self) -> dict[str, Any]:
        return {key: value for section in asdict(self).values() for key, value in section.items()}

    def replace(self, **options: Any) -> Self:
        """Return a copy with the flat `options` changed."""
        return self.from_options(self.to_options() | options)

    def __post_init__(self) -> None:
        """Refuse conflicts between options of different sections."""
        goal, gates = self.goal, self.gates
        if self.deployment.latency_table and len(goal.speedups) != 1:
            raise InputError("--latency-table needs exactly one --speedup")
        if self.transforms.unstructured and not (goal.params or goal.penalty):
            raise InputError("--unstructured gains no speed: its goal is --params or --penalty")
        if self.transforms.unstructured and (gates.method == "decore" or gates.sampling == "local"):
            raise InputError("--unstructured needs hard-concrete gates with shared sampling")
        if self.training.from_scratch and goal.primary[0] == "max_drop":
            raise InputError("--from-scratch has no accuracy to preserve: give a size as its goal")

    @property
    def may_factorize(self) -> bool:
        is_blocked = self.training.from_scratch or self.deployment.latency_table
        return self.transforms.factorise and not is_blocked

    @property
    def has_input_gates(self) -> bool:
        """Whether single input features get gates. The default is on for `--params` alone."""
        requested = self.transforms.gate_inputs
        is_enabled = bool(self.goal.params) if requested is None else requested
        return is_enabled and not self.transforms.unstructured


SECTIONS: dict[str, Any] = get_type_hints(Settings)
OPTIONS: dict[str, Field[Any]] = {
    option.name: option for section in SECTIONS.values() for option in fields(section)
}
PROCESS_OPTIONS = tuple(option.name for option in fields(ProcessSettings))


def require_known_options(names: Iterable[str], known_names: Collection[str]) -> None:
    for name in names:
        if name not in known_names:
            matches = get_close_matches(name.lower(), known_names, n=1)
            suggestion = f"; did you mean {matches[0]!r}?" if matches else ""
            raise InputError(f"unknown option {name!r}{suggestion}")

"""Options that select which parts of the network may change."""

from dataclasses import dataclass

from compressor.core.settings.declaration import SettingsSection, declare_flag, declare_option


@dataclass(frozen=True, kw_only=True)
class TransformSettings(SettingsSection):
    keep: tuple[str, ...] = declare_option(
        (), str, "PATTERN", "Do not prune these layers. Repeatable."
    )
    factorise: bool = declare_flag(True, "Split layers into low-rank pairs where that costs less.")
    gate_inputs: bool | None = declare_flag(None, "Gate single input features. [with --params]")
    unstructured: bool = declare_flag(False, "One gate for each weight: a smaller file, no faster.")

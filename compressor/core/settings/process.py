"""Options of one process. They may differ when a run is resumed."""

from dataclasses import dataclass

from compressor.core.settings.declaration import (
    POSITIVE,
    SettingsSection,
    declare_choice,
    declare_flag,
    declare_option,
)


@dataclass(frozen=True, kw_only=True)
class ProcessSettings(SettingsSection):
    device: str = declare_choice("auto", "auto cpu cuda mps", "The training device.")
    checkpoint_every: float | None = declare_option(
        None,
        float,
        "SECONDS",
        "Checkpoint interval. [30, or more if saving is slow]",
        valid=POSITIVE,
    )
    resume: bool = declare_flag(False, "Continue the interrupted run in the directory.")
    overwrite: bool = declare_flag(False, "Replace the results already in the directory.")

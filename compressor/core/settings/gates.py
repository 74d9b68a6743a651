"""Options of the methods that learn the gates."""

import math
from dataclasses import dataclass

from compressor.core.settings.declaration import (
    POSITIVE,
    SettingsSection,
    ValidRange,
    declare_choice,
    declare_flag,
    declare_option,
)


@dataclass(frozen=True, kw_only=True)
class GateSettings(SettingsSection):
    method: str = declare_choice("l0", "l0 decore vid", "How the gates are learned.")
    weight_decay: float = declare_option(
        0.0,
        float,
        "X",
        "L0: the L2 penalty on open weights.",
        valid=ValidRange(-math.ulp(0), math.inf, "must not be negative"),
    )
    sampling: str = declare_choice(
        "shared", "shared local", "L0: one sample per batch, or per example."
    )
    test_gate: str = declare_choice("paper", "paper median", "L0: the test-time gate.")
    beta: float = declare_option(2 / 3, float, "X", "L0: the temperature.", valid=POSITIVE)
    gamma: float = declare_option(
        -0.1,
        float,
        "X",
        "L0: the lower end of the stretch.",
        valid=ValidRange(-math.inf, 0, "must be below 0"),
    )
    zeta: float = declare_option(
        1.1,
        float,
        "X",
        "L0: the upper end of the stretch.",
        valid=ValidRange(1, math.inf, "must be above 1"),
    )
    baseline: bool | None = declare_flag(None, "DECORE: learn a baseline. [unless --penalty]")

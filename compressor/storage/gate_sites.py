"""Map gate values between unit indices and gate sites, the graph positions at which gates act.

Stored gates are keyed by site, so they remain valid when the analysis numbers units differently.
"""

import numpy as np
import torch
from torch import Tensor

from compressor.analysis.units import FROZEN, Analysis
from compressor.gates.gated import gather_unit_values
from exporters.errors import InputError


def list_gate_sites(analysis: Analysis) -> dict[str, np.ndarray]:
    """Return the unit at each position of each site: `weight_node/dim`, or a branch's join node."""
    sites = {
        f"{consumer.weight.name}/{consumer.weight_dim}": analysis.get_units_along(
            consumer.weight, consumer.weight_dim
        )
        for consumer in analysis.trace.consumers
    }
    return sites | {
        branch.join.name: np.array([unit]) for unit, branch in analysis.branches.items()
    }


def group_by_site(analysis: Analysis, values: Tensor) -> dict[str, Tensor]:
    """Convert `values`, of shape (units,), to one vector for each site. Frozen positions are 1."""
    return {
        name: gather_unit_values(values, units) for name, units in list_gate_sites(analysis).items()
    }


def collect_from_sites(
    analysis: Analysis, stored: dict[str, Tensor], stored_unit_count: int | None
) -> Tensor:
    """Invert `group_by_site`, or raise `InputError` if that would change or invent a gate.

    The analysis may have gained rules since the gates were stored, and find more units than
    `stored_unit_count`. Only so many may lack a stored value. They get 1, as they were frozen
    while the network trained.
    """
    sites = list_gate_sites(analysis)
    values, is_stored = torch.ones(analysis.unit_count), np.zeros(analysis.unit_count, bool)
    for name, site_values in stored.items():
        if name not in sites or site_values.shape != sites[name].shape:
            raise InputError(f"the stored gates at {name!r} match no layer of the stored network")
        is_gated = sites[name] != FROZEN
        values[sites[name][is_gated]] = site_values[is_gated]
        is_stored[sites[name][is_gated]] = True

    new_unit_count = 0 if stored_unit_count is None else analysis.unit_count - stored_unit_count
    if (~is_stored).sum() > max(new_unit_count, 0):
        name = next(name for name, units in sites.items() if not is_stored[units[units >= 0]].all())
        raise InputError(f"the stored gates lack the values at {name!r}")
    for name, site_values in stored.items():
        if not torch.equal(gather_unit_values(values, sites[name]), site_values):
            raise InputError(
                f"the stored gates at {name!r} act on channels that are frozen or coupled to others"
            )
    return values

"""Detect when a budget is reachable by removing only units whose activations are constant.

The refit moves a constant into its consumer's bias, so such a cut loses almost nothing, and a lossy
transform before it would only add error.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

from compressor.analysis.trace import Consumer
from compressor.analysis.units import Analysis
from compressor.cost.polynomial import CostPolynomial
from exporters.signature import Inputs


@torch.no_grad()
def is_reachable_by_constant_units(
    analysis: Analysis, cost: CostPolynomial, budget: float, batches: Iterable[Inputs]
) -> bool:
    """Return whether the units that vary over `batches` cost at most `budget`.

    The small example batch runs first, and for most networks it already decides the answer.
    """
    consumers = analysis.trace.consumers
    # FROZEN indexes the last entry.
    is_varying = torch.zeros(analysis.unit_count + 1, dtype=torch.bool)
    is_varying[list(analysis.branches)] = True
    first_rows: dict[Consumer, Tensor] = {}
    for inputs in (analysis.network.example, *batches):
        sources = {c.source.name: torch.empty(0) for c in consumers if c.source}
        analysis.network.run({name: x.clone() for name, x in inputs.items()}, {}, sources)
        for consumer in consumers:
            units = torch.tensor(analysis.get_units_along(consumer.weight, consumer.weight_dim))
            if consumer.source and (x := sources[consumer.source.name]).numel():
                rows = x.movedim(consumer.source_dim, -1).reshape(-1, len(units))
                units = units[(rows != first_rows.setdefault(consumer, rows[0].clone())).any(0)]
            is_varying[units] = True
        if cost.evaluate_units(is_varying[:-1]) > budget:
            return False
    return True

"""The gate classes, keyed by the values of `--method`."""

from compressor.analysis.units import Analysis
from compressor.core.settings import Settings
from compressor.gates.base import Gates, SparsityTarget
from compressor.gates.decore import DecoreGates
from compressor.gates.gated import GatedNetwork
from compressor.gates.l0 import L0Gates, VidGates
from compressor.gates.weights import WeightGatedNetwork

METHODS: dict[str, type[Gates]] = {"l0": L0Gates, "decore": DecoreGates, "vid": VidGates}


def create_gates(analysis: Analysis, target: SparsityTarget, settings: Settings) -> Gates:
    """Create the selected method's gates: one per unit, or one per weight if unstructured."""
    network_class = WeightGatedNetwork if settings.transforms.unstructured else GatedNetwork
    return METHODS[settings.gates.method](network_class(analysis), target, settings)

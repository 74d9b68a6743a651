"""The operator rules. Importing this package registers them; see `rule_context` for the API."""

from compressor.analysis.rules import (
    indexing,
    layers,
    norms,
    pointwise,
    products,
    recurrent,
    shapes,
    spatial,
)

__all__ = ["indexing", "layers", "norms", "pointwise", "products", "recurrent", "shapes", "spatial"]

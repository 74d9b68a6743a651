"""MAC and parameter counts as functions of the number of kept units."""

from compressor.analysis.units import Analysis
from compressor.cost.polynomial import CostPolynomial, CostTerm


def count_macs(analysis: Analysis) -> CostPolynomial:
    """Return the multiply-accumulates per example of all operators, prunable or not."""
    batch_size = analysis.network.example_batch_size
    return CostPolynomial(
        analysis,
        (
            CostTerm(count.node, count.macs / batch_size, count.axes)
            for count in analysis.trace.mac_counts
        ),
    )


def count_parameters(analysis: Analysis) -> CostPolynomial:
    """Return the number of trainable parameters. Tied weights count once."""
    shapes, layouts = analysis.trace.shapes, analysis.trace.layouts
    return CostPolynomial(
        analysis,
        (CostTerm(node, shapes[node].numel(), layouts[node]) for node in analysis.list_weights()),
    )

"""The result of applying the operator rules to a graph."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch.fx import Node

from compressor.analysis.slots import Axis, Slots

RULES_VERSION = 2
"""Stored gates are cut by the rules with which they were learned.

A rule that only frees frozen channels needs no new version; one that regroups units does.
Version 1 removes only whole groups of a grouped transposed convolution.
"""

Layout = list[Axis]
"""One axis for each dimension of a tensor."""

CountKept = Callable[[Axis], int]
"""Returns the number of positions of an axis that a cut keeps."""

ArgumentEdit = Callable[[Node, CountKept], None]
"""Updates the size arguments of a node's copy in the cut graph."""


@dataclass(frozen=True, eq=False)
class Consumer:
    """A node's sum over dimension `weight_dim` of `weight`. Gates are applied here.

    Scaling slice i of the weight by zero equals removing channel i, whatever biases, norms and
    activation functions precede the node.
    """

    node: Node
    weight: Node
    weight_dim: int
    output_axis: Axis
    """The output channels that `weight` produces."""
    source: Node | None = None
    """The summed activation, if scaling its `source_dim` equals scaling the weight."""
    source_dim: int = -1
    bias: Node | None = None
    """A vector that is added to the output, along the weight's remaining first dimension."""
    ordinal: int = 0
    """The number of earlier consumers with the same `node` and `weight`."""

    @property
    def key(self) -> str:
        """A unique name that survives graph copies. Checkpoints store it."""
        return f"{self.node.name}/{self.weight.name}" + (f"/{self.ordinal}" if self.ordinal else "")


@dataclass(frozen=True)
class ChannelStatistic:
    """A normalization or reduction. In a gated network it includes only the open channels."""

    node: Node
    dims: list[int]
    """The reduced dimensions of the node's first argument."""


@dataclass(frozen=True)
class MacCount:
    """Multiply-accumulates that `node` executes for the example batch."""

    node: Node
    macs: int
    axes: list[Axis]
    """`macs` is proportional to the size of each. Empty if no rule was applied to the node."""


@dataclass
class Trace:
    shapes: dict[Node, Any]
    """For the example batch: a `torch.Size`, a list of them, or None for a non-tensor."""
    rules_version: int = RULES_VERSION
    slots: Slots = field(default_factory=Slots)
    layouts: dict[Node, Any] = field(default_factory=dict)
    """A `Layout` for each shape in `shapes`."""
    consumers: list[Consumer] = field(default_factory=list)
    statistics: list[ChannelStatistic] = field(default_factory=list)
    mac_counts: list[MacCount] = field(default_factory=list)
    edits: dict[Node, list[ArgumentEdit]] = field(default_factory=dict)
    axes_by_kind: dict[str, list[Axis]] = field(default_factory=lambda: defaultdict(list))
    """Axes by the name that reports use for their units: "channels", "neurons" or "heads"."""


def list_axes(layout: Any) -> Iterator[Axis]:
    """Yield the axes of a layout, of a nested list of layouts, or of None."""
    if isinstance(layout, np.ndarray):
        yield layout
    else:
        for part in layout or ():
            yield from list_axes(part)

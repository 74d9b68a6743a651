"""Number the units of a network, and group them into families.

A unit is what one gate removes: a channel, a neuron, a head, a group or a residual branch. Apart
from branches, it is a class of tied slots that is not frozen and that at least one layer consumes.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

import numpy as np
from torch import nn
from torch.fx import Node

from compressor.analysis.branches import Branch, find_branches
from compressor.analysis.propagation import propagate_slots
from compressor.analysis.reasons import NO_CONSUMER, FrozenReason
from compressor.analysis.slots import Axis
from compressor.analysis.trace import RULES_VERSION, Trace, list_axes
from compressor.graph.network import Network
from compressor.graph.nodes import get_operator_name, is_exclusive_tensor

FROZEN = -1
"""The unit index of a position that cannot be removed."""


@dataclass(frozen=True)
class UnitFamily:
    """Units that occur on the same axes, so that the cost depends only on how many are kept."""

    name: str
    kind: str
    units: np.ndarray


class Analysis:
    """The prunable units of `network`, apart from the layers that match a pattern in `keep`.

    Channel units are numbered in the order of their smallest slot, and branches follow.
    Checkpoints store gate parameters in this order.
    """

    def __init__(
        self, network: Network, keep: Sequence[str] = (), rules_version: int = RULES_VERSION
    ) -> None:
        def matches_keep_pattern(node: Node) -> bool:
            return node.op == "get_attr" and any(matches_pattern(str(node.target), p) for p in keep)

        self.network, self.matches_keep_pattern = network, matches_keep_pattern
        self.trace: Trace = propagate_slots(network, matches_keep_pattern, rules_version)
        slots = self.trace.slots
        roots = slots.find_roots(np.arange(slots.slot_count))
        consumed = [
            slots.find_roots(self.trace.layouts[c.weight][c.weight_dim])
            for c in self.trace.consumers
        ]
        gated = np.unique(np.concatenate([np.array([], int), *consumed]))
        gated = gated[gated >= 0]
        # `get_units` maps every negative slot to the extra last entry.
        self._unit_of_slot = np.append(
            np.where(np.isin(roots, gated), np.searchsorted(gated, roots), FROZEN), FROZEN
        )

        branches = find_branches(network.graph, self.trace, matches_keep_pattern)
        self.branches: dict[int, Branch] = dict(enumerate(branches, start=len(gated)))
        self.unit_count = len(gated) + len(branches)
        self.families = self._group_channel_units(len(gated)) + [
            UnitFamily(self._get_branch_name(branch), "branch", np.array([unit]))
            for unit, branch in self.branches.items()
        ]
        self.family_by_unit = np.zeros(self.unit_count, int)
        for i, family in enumerate(self.families):
            self.family_by_unit[family.units] = i

    def get_units(self, axis: Axis) -> np.ndarray:
        """Return the unit index, or FROZEN, at each position of `axis`."""
        return self._unit_of_slot[np.maximum(axis, -1)]

    def get_units_along(self, node: Node, dim: int) -> np.ndarray:
        return self.get_units(self.trace.layouts[node][dim])

    def list_weights(self) -> list[Node]:
        """Return the nodes of the trainable stored tensors."""
        stored = self.network.graph.find_nodes(op="get_attr")
        return [node for node in stored if isinstance(self.network.get_tensor(node), nn.Parameter)]

    def list_frozen_reasons(self) -> dict[str, FrozenReason]:
        """Return the reason for each layer of which no output channel can be removed."""
        reasons = {}
        for consumer in self.trace.consumers:
            outputs = consumer.output_axis
            is_layer = consumer.weight.op == "get_attr" and len(outputs) > 1
            if is_layer and (self.get_units(outputs) == FROZEN).all():
                root = int(self.trace.slots.find_roots(outputs).min())
                reason = self.trace.slots.get_reason(root) if root < 0 else NO_CONSUMER
                reasons[get_layer_name(consumer.weight)] = reason
        return reasons

    def list_frozen_layers(self) -> dict[str, str]:
        """Return the descriptions of `list_frozen_reasons`, for reports."""
        return {name: reason.description for name, reason in self.list_frozen_reasons().items()}

    def find_flattened_input_layers(self, frozen: bool) -> list[str]:
        """Return the names of linear nodes whose [batch, features] input has no per-feature units.

        If `frozen`, all their features are frozen; otherwise several features share each unit.
        """
        names = []
        for consumer in self.trace.consumers:
            node, weight = consumer.node, consumer.weight
            if get_operator_name(node) == "linear" and len(self.trace.shapes[node]) == 2:
                units = self.get_units_along(weight, consumer.weight_dim)
                is_coarse = len(np.unique(units)) < len(units) and (units == FROZEN).all() == frozen
                if (
                    is_coarse
                    and is_exclusive_tensor(weight)
                    and not self.matches_keep_pattern(weight)
                ):
                    names.append(node.name)
        return names

    def _group_channel_units(self, unit_count: int) -> list[UnitFamily]:
        """Group units by a hash: the sum of a random tag for each occurrence on an axis."""
        distinct = {id(axis): axis for axis in list_axes(list(self.trace.layouts.values()))}
        signature = np.zeros(unit_count + 1, np.int64)
        tags = np.random.default_rng(0).integers(2**40, size=len(distinct))
        for axis, tag in zip(distinct.values(), tags, strict=True):
            np.add.at(signature, self.get_units(axis), tag)

        names = np.full(unit_count + 1, "", object)
        for node in reversed(self.list_weights()):
            for axis in self.trace.layouts[node]:
                names[self.get_units(axis)] = get_layer_name(node)
        kinds = np.full(unit_count + 1, "channels", object)
        trunks = [axis for b in self.branches.values() for axis in self.trace.layouts[b.join]]
        axes_by_kind = {**self.trace.axes_by_kind, "residual width": trunks}
        for kind in ("neurons", "channels", "heads", "residual width"):  # in ascending priority
            for axis in axes_by_kind.get(kind, []):
                kinds[self.get_units(axis)] = kind

        members: dict[int, list[int]] = {}
        for unit, key in enumerate(signature[:-1].tolist()):
            members.setdefault(key, []).append(unit)
        return [UnitFamily(names[m[0]], kinds[m[0]], np.array(m)) for m in members.values()]

    def _get_branch_name(self, branch: Branch) -> str:
        weights = [n for n in branch.nodes if n.op == "get_attr" and len(self.trace.layouts[n]) > 1]
        return get_layer_name(max(weights)) if weights else branch.output.name


def get_layer_name(weight: Node) -> str:
    return str(weight.target).removesuffix(".weight")


def matches_pattern(tensor_name: str, pattern: str) -> bool:
    """Return whether the glob `pattern` matches the tensor or a module that contains it."""
    return fnmatchcase(tensor_name, pattern) or fnmatchcase(tensor_name, f"{pattern}.*")

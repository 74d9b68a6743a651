"""A union-find over slots.

A slot is an integer that identifies one position along one dimension of a tensor, so a tensor of
shape [2, 3] has five. Slots that are *tied* form a class, which is kept or removed as a whole.
For `y = linear(x, w, b)`, slot i of `w`'s rows is tied to slot i of `b` and of `y`'s columns.

A negative slot is *frozen*: it cannot be removed, and its value encodes the reason. The root of a
class is its smallest slot, so tying a class to a frozen slot freezes the whole class.
"""

from dataclasses import dataclass

import numpy as np

from compressor.analysis.reasons import OTHER_FACTOR_PRUNED, SINGLE_CHANNEL, FrozenReason

Axis = np.ndarray
"""The slots of one dimension, as an integer array of shape [size]. A slot may occur repeatedly."""


@dataclass(frozen=True)
class Factorization:
    """The constraint that `flattened` is the row-major flattening of `factors`.

    A reshape between [heads * size] and [heads, size] can lose whole heads, or the same positions
    in every head. Only one factor is pruned; `Slots.resolve_factorizations` selects it.
    """

    flattened: Axis
    factors: list[Axis]
    prefer_first: bool
    """If several factors are prunable, select the first instead of the longest."""


class Slots:
    """Allocates slots and maintains their classes. Each operation is vectorized over an axis."""

    def __init__(self) -> None:
        self.parent = np.arange(1024)
        self.slot_count = 0
        self.reasons: list[FrozenReason] = []
        self.factorizations: list[Factorization] = []

    def allocate(self, size: int) -> Axis:
        """Return an axis of `size` new slots, each in a class of its own."""
        self.slot_count += size
        if self.slot_count > len(self.parent):
            self.parent = np.append(self.parent, np.arange(len(self.parent), 2 * self.slot_count))
        return np.arange(self.slot_count - size, self.slot_count)

    def allocate_frozen(self, size: int, reason: FrozenReason) -> Axis:
        """Return an axis of `size` positions that are frozen for `reason`."""
        if reason not in self.reasons:
            self.reasons.append(reason)
        return np.full(size, -1 - self.reasons.index(reason))

    def get_reason(self, frozen_slot: int) -> FrozenReason:
        return self.reasons[-1 - frozen_slot]

    def find_roots(self, axis: Axis) -> Axis:
        """Return the root of each slot's class, with path compression."""
        roots, is_allocated = axis, axis >= 0
        while True:
            parents = np.where(roots < 0, roots, self.parent[np.maximum(roots, 0)])
            if (parents == roots).all():
                self.parent[axis[is_allocated]] = roots[is_allocated]
                return roots
            roots = parents

    def tie(self, a: Axis, b: Axis) -> None:
        """Merge the classes of `a[i]` and `b[i]` for every i."""
        assert len(a) == len(b), f"cannot tie axes of sizes {len(a)} and {len(b)}"
        # A root that occurs in several pairs gets one parent per pass, so repeat until stable.
        while a is not b:
            a, b = self.find_roots(a), self.find_roots(b)
            low, high = np.minimum(a, b), np.maximum(a, b)
            is_separate = (low != high) & (high >= 0)
            if not is_separate.any():
                return
            np.minimum.at(self.parent, high[is_separate], low[is_separate])

    def freeze(self, axis: Axis, reason: FrozenReason) -> None:
        self.tie(axis, self.allocate_frozen(len(axis), reason))

    def is_frozen(self, axis: Axis) -> bool:
        """Return whether every position of `axis` is frozen."""
        return bool((self.find_roots(axis) < 0).all())

    def flatten(self, factors: list[Axis]) -> Axis:
        """Return the axis that results from flattening the dimensions `factors`."""
        prunable = [i for i, factor in enumerate(factors) if not self.is_frozen(factor)]
        if len(prunable) <= 1:
            return _broadcast_factor(factors, prunable[0] if prunable else 0)
        flattened = self.allocate(int(np.prod([len(factor) for factor in factors])))
        self.factorizations.append(Factorization(flattened, factors, prefer_first=False))
        return flattened

    def unflatten(self, axis: Axis, sizes: list[int], prefer_first: bool = False) -> list[Axis]:
        """Return the axes that result from unflattening `axis` into `sizes`."""
        if len(sizes) == 1:
            return [axis]
        if self.is_frozen(axis):
            return [np.full(size, self.find_roots(axis[:1])[0]) for size in sizes]
        factors = [
            self.allocate(size) if size > 1 else self.allocate_frozen(size, SINGLE_CHANNEL)
            for size in sizes
        ]
        self.factorizations.append(Factorization(axis, factors, prefer_first))
        return factors

    def resolve_factorizations(self) -> None:
        """Select the pruned factor of every factorization. Call this after all rules have run.

        Factorizations with a single candidate are resolved first, and their choices propagate.
        In attention, the head size of the queries is frozen, which selects the heads. The values
        share those heads and so select them too, although their own head size is prunable.
        """
        pending, selected_roots = self.factorizations, set[int]()
        while pending:
            unresolved = [
                f for f in pending if not self._select_factor(f, selected_roots, force=False)
            ]
            if len(unresolved) == len(pending):
                unresolved = [
                    f for f in pending if not self._select_factor(f, selected_roots, force=True)
                ]
            pending = unresolved

    def _select_factor(
        self, factorization: Factorization, selected_roots: set[int], force: bool
    ) -> bool:
        """Select a factor and freeze the others. Without `force`, return False if ambiguous."""
        factors = factorization.factors
        roots = [self.find_roots(factor) for factor in factors]
        prunable = [i for i, root in enumerate(roots) if len(np.unique(root[root >= 0])) > 1]
        candidates = [i for i in prunable if int(roots[i].max()) in selected_roots] or prunable
        if len(candidates) > 1 and not force:
            return False
        if factorization.prefer_first and 0 in candidates:
            selected = 0
        else:
            selected = max(candidates or range(len(factors)), key=lambda i: len(factors[i]))
        self.tie(factorization.flattened, _broadcast_factor(factors, selected))
        for i, factor in enumerate(factors):
            if i != selected:
                self.freeze(factor, OTHER_FACTOR_PRUNED)
        selected_roots.add(int(self.find_roots(factors[selected]).max()))
        return True


def _broadcast_factor(factors: list[Axis], index: int) -> Axis:
    """Return the slot of `factors[index]` at each position of the flattened `factors`."""
    shape = [-1 if i == index else 1 for i in range(len(factors))]
    return np.broadcast_to(factors[index].reshape(shape), [len(f) for f in factors]).flatten()

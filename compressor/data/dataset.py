"""A split of the user's examples, iterated as batches of named inputs and optional labels."""

import itertools
import math
import random
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.data import default_collate

from compressor.core.randomness import seed_generators
from compressor.data.arrays import ArrayDataset
from compressor.data.fields import FieldRoles, FieldSelector
from compressor.data.table import format_names
from exporters.errors import InputError, wrap_input_errors
from exporters.signature import ForwardSignature, Inputs, ModelCallError, normalize_input

Batch = tuple[Inputs, Any]
"""Inputs and labels. The labels are a tensor or None, or any value for a custom loss or metric."""
MAX_BUFFERED_ELEMENTS = 40_000_000
"""The limit on tensor elements that are buffered while examples are grouped by shape."""
EXAMPLE_OVERHEAD_ELEMENTS = 4000
"""The fixed cost of an example, expressed in tensor elements."""


@dataclass(frozen=True)
class DataSplit:
    """The examples `dataset[row]` for each of `rows`, an int64 tensor [examples]."""

    dataset: Any
    rows: Tensor
    selector: FieldSelector
    collate: Callable[[list[Any]], Any] = default_collate
    column_roles: FieldRoles | None = None
    """Set if the source is a table, whose columns the dataset has already selected."""
    transform_labels: Callable[[Inputs, Any], Any] | None = None
    """Maps the inputs and labels (possibly None) of each batch to the labels that the task uses."""

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def signature(self) -> ForwardSignature:
        return self.selector.signature

    @property
    def is_labeled(self) -> bool:
        return next(self.iterate_batches(1))[1] is not None

    def get_field_roles(self) -> FieldRoles:
        """Return how the source's columns, arrays or tuple elements are used."""
        if self.column_roles:
            return self.column_roles
        with wrap_input_errors("the data cannot be read"):
            roles = self.selector.select_fields(next(self._iterate_collated(self.rows, 1))).roles
        ignored = self.dataset.ignored if isinstance(self.dataset, ArrayDataset) else ()
        return roles._replace(ignored=(*roles.ignored, *ignored))

    @contextmanager
    def explain_model_errors(self) -> Iterator[None]:
        """Add the input fields, and the options that select them, to a `ModelCallError`."""
        try:
            yield
        except ModelCallError as error:
            inputs, _, ignored = self.get_field_roles()
            if len(inputs) < 2 and not ignored:
                raise
            omitted = f", without {format_names(ignored)}" if ignored else ""
            raise ModelCallError(
                f"{error}. The {len(inputs)} inputs from the data are {format_names(inputs)}"
                f"{omitted}; --label-column, --ignore-column and --column change that"
            ) from error.__cause__

    def split(self, count: int, seed: int) -> tuple["DataSplit", "DataSplit"]:
        """Draw `count` examples at random; return the remaining examples and the drawn ones."""
        rows = self.shuffle_rows(seed)
        return replace(self, rows=rows[count:]), replace(self, rows=rows[:count])

    def shuffle_rows(self, seed: int) -> Tensor:
        return self.rows[torch.randperm(len(self), generator=torch.Generator().manual_seed(seed))]

    def iterate_batches(
        self, batch_size: int, seed: int | None = None, duplicate_singletons: bool = False
    ) -> Iterator[Batch]:
        """Yield one pass in batches of at most `batch_size`, shuffled if there is a `seed`.

        The global generators are reseeded for each batch, so random augmentation repeats. With
        `duplicate_singletons`, a batch of one repeats its example, because batch norm needs two.
        """
        rows = self.rows if seed is None else self.shuffle_rows(seed)
        with wrap_input_errors("the data cannot be read"):
            for batch in self._iterate_collated(rows, batch_size, seed or 0, duplicate_singletons):
                yield self._parse_batch(batch)

    def _iterate_collated(
        self, rows: Tensor, batch_size: int, seed: int = 0, duplicate_singletons: bool = False
    ) -> Iterator[Any]:
        groups: Iterator[list[Any]]
        if isinstance(self.dataset, ArrayDataset):
            groups = (
                rows[start : start + batch_size].tolist()
                for start in range(0, len(rows), batch_size)
            )
            collate: Callable[[list[Any]], Any] = self.dataset.__getitem__
        else:
            groups, collate = self._group_examples(rows.tolist(), batch_size), self.collate
        for batch_index in itertools.count():
            seed_generators(seed, batch_index)
            if not (group := next(groups, None)):
                return
            yield collate(group * 2 if duplicate_singletons and len(group) == 1 else group)

    def _group_examples(self, rows: list[int], batch_size: int) -> Iterator[list[Any]]:
        """Without a custom `collate`, group examples by shape, so that none needs padding."""
        buckets: dict[Any, list[Any]] = defaultdict(list)
        element_count = 0
        for row in rows:
            example = self.dataset[row]
            if self.collate is default_collate:
                example = _convert_number_lists(example)
            shapes = tuple(getattr(leaf, "shape", ()) for leaf in tree_leaves(example))
            bucket = buckets[shapes if self.collate is default_collate else ()]
            bucket.append(example)
            element_count += sum(map(math.prod, shapes)) + EXAMPLE_OVERHEAD_ELEMENTS
            if (
                len(buckets) == 1 and len(bucket) == batch_size
            ) or element_count > MAX_BUFFERED_ELEMENTS:
                yield from _shuffle_batches(buckets.values(), batch_size)
                buckets, element_count = defaultdict(list), 0
        yield from _shuffle_batches(buckets.values(), batch_size)

    def _parse_batch(self, batch: Any) -> Batch:
        arguments, labels, _ = self.selector.select_fields(batch)
        if not (inputs := self.signature.bind(arguments)):
            raise InputError("the data has no tensors to use as inputs")
        labels = tree_map_only(Tensor, _normalize_labels, labels)
        return inputs, self.transform_labels(inputs, labels) if self.transform_labels else labels


def _normalize_labels(labels: Tensor) -> Tensor:
    """torch stores the wide unsigned types, but has few operators for them."""
    is_wide_unsigned = labels.dtype in (torch.uint16, torch.uint32, torch.uint64)
    return normalize_input(labels.long() if is_wide_unsigned else labels)


def _convert_number_lists(example: Any) -> Any:
    """Tokenizers return lists of numbers, which `default_collate` would transpose."""
    if isinstance(example, Mapping):
        return {key: _convert_number_lists(value) for key, value in example.items()}
    if isinstance(example, list):
        if all(isinstance(value, int | float) for value in example):
            return torch.tensor(example)
        return list(map(_convert_number_lists, example))
    return tuple(map(_convert_number_lists, example)) if isinstance(example, tuple) else example


def _shuffle_batches(buckets: Iterable[list[Any]], batch_size: int) -> list[list[Any]]:
    """Split `buckets` into batches in random order, so that a short run also sees rare shapes."""
    batches = [
        bucket[i : i + batch_size] for bucket in buckets for i in range(0, len(bucket), batch_size)
    ]
    random.Random(len(batches)).shuffle(batches)
    return batches

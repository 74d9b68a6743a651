"""Keep a small dataset in GPU memory, so that later epochs neither decode nor copy examples."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from compressor.core.devices import copy_to_device
from compressor.data.arrays import ArrayDataset
from compressor.data.dataset import Batch, DataSplit
from compressor.data.images import ImageDataset

MAX_MEMORY_FRACTION = 0.25


class DeviceCache:
    """The examples of `data`, each copied to `device` when a batch first needs it.

    `template` is a batch that gives the examples' nesting, shapes and dtypes.
    """

    def __init__(self, data: DataSplit, template: Batch, device: str) -> None:
        self.data, self.device, row_count = data, device, len(data.dataset)
        self.is_loaded = torch.zeros(row_count, dtype=torch.bool)
        self.tensors = tree_map_only(
            Tensor, lambda x: x.new_empty(row_count, *x.shape[1:], device=device), template
        )

    @classmethod
    def create_if_useful(cls, data: DataSplit, device: str) -> Self | None:
        """Return a cache on a CUDA device, if the examples are constant and fit."""
        # A user's own dataset may augment at random, so only this package's types qualify.
        is_constant = isinstance(data.dataset, ArrayDataset | ImageDataset)
        if torch.device(device).type != "cuda" or not is_constant:
            return None
        template = next(data.iterate_batches(1))
        example_bytes = sum(x.nbytes for x in _list_tensors(template))
        free_bytes, _ = torch.cuda.mem_get_info(device)
        fits = example_bytes * len(data.dataset) <= MAX_MEMORY_FRACTION * free_bytes
        return cls(data, template, device) if fits else None

    def get_batch(self, rows: Tensor) -> Batch | None:
        """Return the examples at the host vector `rows`, or None if their shapes differ."""
        if len(missing := rows[~self.is_loaded[rows]].unique()):
            indices, batch = copy_to_device((missing, self._read_batch(missing)), self.device)
            for stored, x in zip(_list_tensors(self.tensors), _list_tensors(batch), strict=True):
                if x.shape != (len(missing), *stored.shape[1:]):
                    return None
                stored.index_copy_(0, indices, x)
            self.is_loaded[missing] = True
        indices = copy_to_device(rows, self.device)
        return tree_map_only(Tensor, lambda x: x.index_select(0, indices), self.tensors)

    def _read_batch(self, rows: Tensor) -> Batch:
        dataset: Any = self.data.dataset
        if isinstance(dataset, ImageDataset):  # Pillow releases the GIL while it decodes.
            with ThreadPoolExecutor() as pool:
                examples = pool.map(dataset.__getitem__, rows.tolist())
                dataset = dict(zip(rows.tolist(), examples, strict=True))
        return next(replace(self.data, dataset=dataset, rows=rows).iterate_batches(len(rows)))


def _list_tensors(batch: Batch) -> list[Tensor]:
    return [x for x in tree_leaves(batch) if isinstance(x, Tensor)]

"""An infinite stream of training batches, with a position that can be saved and restored."""

import itertools
import random
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from compressor.core.devices import copy_to_device
from compressor.core.randomness import seed_generators
from compressor.data.augmentation import ImageAugmentation
from compressor.data.dataset import Batch, DataSplit
from compressor.data.device_cache import DeviceCache

WINDOW_SIZE = 8192
"""The number of rows that are shuffled and batched together. Resuming rereads at most one."""
SEED_STRIDE = 1_000_003


@dataclass
class StreamPosition:
    window: int = 0
    """The index of the current window, counted across epochs."""
    batch_count: int = 0
    """The batches consumed from that window."""
    max_length: int = 0
    """The element count of the largest example so far."""


class BatchStream(Iterator[Batch]):
    """Augmented batches of `batch_size` examples on `device`.

    Examples under half the maximum length are subsampled, as long ones exercise more of the model.
    """

    def __init__(
        self,
        data: DataSplit,
        batch_size: int,
        seed: int,
        is_flip_invariant: bool = False,
        device: str = "cpu",
    ) -> None:
        self.data, self.batch_size, self.seed, self.device = data, batch_size, seed, device
        self.augmentation = ImageAugmentation.select(data, is_flip_invariant)
        self.augmentation_intensity = 0.0
        """From 0 to 1; see `ImageAugmentation`."""
        self._cache = DeviceCache.create_if_useful(data, device)
        self.seek(StreamPosition())

    @property
    def is_strongly_augmented(self) -> bool:
        return self.augmentation_intensity > 0 and self.augmentation.is_natural

    def seek(self, position: StreamPosition) -> None:
        self.position = position
        self._batches = self._generate_batches(position)

    def __next__(self) -> Batch:
        return next(self._batches)

    def _generate_batches(self, position: StreamPosition) -> Iterator[Batch]:
        windows: tuple[Tensor, ...] = ()
        windows_per_epoch = -(-len(self.data) // WINDOW_SIZE)
        while True:
            epoch, index = divmod(position.window, windows_per_epoch)
            if not windows or not index:
                rows = self.data.shuffle_rows(self.seed * SEED_STRIDE + epoch)
                windows = rows.tensor_split(windows_per_epoch)
            batches = self._read_window(windows[index], self.seed * SEED_STRIDE + position.window)
            for batch in itertools.islice(batches, position.batch_count, None):
                position.batch_count += 1
                length = sum(x.shape[1:].numel() for x in batch[0].values())
                position.max_length = max(position.max_length, length)
                if random.random() * position.max_length / 2 <= length:
                    inputs, labels = copy_to_device(batch, self.device)
                    yield self.augmentation(inputs, epoch, self.augmentation_intensity), labels
            position.window, position.batch_count = position.window + 1, 0

    def _read_window(self, rows: Tensor, seed: int) -> Iterator[Batch]:
        # A cached batch wraps around to the full size, because each size needs its own CUDA graph.
        size = max(min(self.batch_size, len(rows)), 2)
        for index, start in enumerate(range(0, len(rows), size)):
            batch_rows = rows[torch.arange(start, start + size) % len(rows)]
            if not (batch := self._cache and self._cache.get_batch(batch_rows)):
                self._cache, remainder = None, replace(self.data, rows=rows[start:])
                yield from remainder.iterate_batches(
                    self.batch_size, seed, duplicate_singletons=True
                )
                return
            seed_generators(seed, index)
            yield batch

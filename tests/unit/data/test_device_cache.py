import itertools

import torch
from torch import nn

from compressor.data.device_cache import DeviceCache
from compressor.data.images import ImageDataset
from compressor.data.reader import DataReader
from compressor.data.stream import BatchStream
from exporters.signature import ForwardSignature


def create_cache(load_image):
    dataset = ImageDataset(load_image, torch.as_tensor, 6, [0, 1, 2, 0, 1, 2], "")
    data = DataReader(ForwardSignature.from_module(nn.Identity()))(dataset)
    return DeviceCache(data, next(data.iterate_batches(1)), "cpu")


def test_each_image_is_decoded_once():
    images, decoded_rows = torch.randn(6, 3, 4, 4), []
    cache = create_cache(lambda row: decoded_rows.append(row) or images[row])
    decoded_rows.clear()
    for rows in (torch.tensor([4, 1, 4]), torch.tensor([5, 1, 0])):
        inputs, labels = cache.get_batch(rows)
        assert torch.equal(inputs["input"], images[rows])
        assert torch.equal(labels, rows % 3)
    assert sorted(decoded_rows) == [0, 1, 4, 5]


def test_images_of_unequal_size_are_not_cached():
    cache = create_cache(lambda row: torch.zeros(3, 4, 4 + row // 3))
    assert cache.get_batch(torch.tensor([0, 5])) is None
    assert cache.get_batch(torch.tensor([4, 5])) is None


def test_cached_stream_covers_each_epoch_in_full_batches(monkeypatch):
    def create_cpu_cache(data, device):
        return DeviceCache(data, next(data.iterate_batches(1)), device)

    monkeypatch.setattr(DeviceCache, "create_if_useful", create_cpu_cache)
    data = DataReader(ForwardSignature.from_module(nn.Identity()))(torch.arange(10.0)[:, None])
    stream = BatchStream(data, batch_size=4, seed=0)
    for _ in range(2):
        epoch = torch.stack([inputs["input"] for inputs, _ in itertools.islice(stream, 3)])
        assert epoch.shape == (3, 4, 1)
        assert epoch.unique().tolist() == list(range(10))

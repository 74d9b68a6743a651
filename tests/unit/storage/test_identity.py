"""A change to the data or the settings changes the identity of a run."""

from pathlib import Path

import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader, Subset, TensorDataset

from compressor.data.reader import DataReader
from compressor.data.splits import Splits
from compressor.storage.identity import (
    compute_data_identity,
    require_same_data,
    require_same_identity,
)
from exporters.errors import InputError
from exporters.signature import ForwardSignature

RUN = Path("run")


def open_splits(source):
    return Splits.open({"train": source, "val": source}, DataReader(ForwardSignature(["x"], 1)))


def assert_change_is_detected(source, create_changed_source, expected_message):
    stored = compute_data_identity(open_splits(source))
    require_same_data(stored, open_splits(source), RUN)
    with pytest.raises(InputError, match=expected_message):
        require_same_data(stored, open_splits(create_changed_source()), RUN)


def test_other_sampler_rows_are_detected():
    dataset = TensorDataset(torch.randn(20, 3))
    first, second = (DataLoader(dataset, 4, sampler=range(i, 10 + i)) for i in (0, 1))
    assert_change_is_detected(first, lambda: second, "selection of train rows")


def test_other_subset_indices_are_detected():
    dataset = TensorDataset(torch.randn(20, 3))
    first, second = (Subset(dataset, [0, 1, last]) for last in (2, 3))
    assert_change_is_detected(first, lambda: second, "selection of train rows")


def test_change_outside_the_sampled_examples_is_detected():
    examples = list(torch.randn(600, 3))
    row = int(open_splits(examples).train.split(256, seed=0)[0].rows[0])
    changed = [x + (index == row) for index, x in enumerate(examples)]
    assert_change_is_detected(examples, lambda: changed, "run: the content of the train data")


def test_changed_image_of_the_same_file_size_is_detected(tmp_path):
    for index in range(4):
        Image.new("L", (4, 4), index).save(tmp_path / f"{index}.bmp")

    def change_image():
        Image.new("L", (4, 4), 9).save(tmp_path / "2.bmp")
        return tmp_path

    assert_change_is_detected(tmp_path, change_image, "content of the train data")


def test_stored_identity_without_newer_keys_matches_only_their_defaults():
    stored = {"--macs": "0.5", "the train data": "a"}
    current = stored | {"--classes": "null", "the selection of train rows": "b"}
    require_same_identity(stored, current, RUN)
    with pytest.raises(InputError, match='--classes was not set and is "all"'):
        require_same_identity(stored, current | {"--classes": '"all"'}, RUN)
    with pytest.raises(InputError, match="the test data has changed"):
        require_same_identity(stored, current | {"the test data": "c"}, RUN)

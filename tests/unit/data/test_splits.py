import tracemalloc

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from torch.utils.data import DataLoader, Subset, TensorDataset

from compressor import InputError
from compressor.data.splits import Splits
from tests.support.data_files import create_reader, create_text_metadata, write_file

VALUES = torch.arange(200) % 40
"""Forty distinct examples, five times each."""


def open_splits(source, metadata=None, **options):
    return Splits.open({"train": source}, create_reader(metadata, **{"macs": 0.5} | options))


def assert_disjoint_slice(splits, values, size):
    held_out = values[splits.val.rows].tolist()
    assert len(set(held_out)) == len(held_out) == size
    expected = [row for row, value in enumerate(values.tolist()) if value not in held_out]
    assert sorted(splits.train.rows.tolist()) == expected


@settings(max_examples=30, deadline=None)
@given(st.lists(st.integers(0, 40), min_size=3).filter(lambda values: len(set(values)) > 1))
def test_slice_is_distinct_and_disjoint_whatever_the_labels(values):
    values = torch.tensor(values)
    splits = open_splits((values[:, None].bfloat16(), torch.arange(len(values))))
    assert_disjoint_slice(splits, values, max(len(values.unique()) // 10, 1))


@pytest.mark.parametrize(
    "source",
    [
        [(torch.ones(2) * value, 0) for value in VALUES],
        [{"x": np.full(2, value), "id": row} for row, value in enumerate(VALUES.tolist())],
        Subset(TensorDataset(torch.rand(40, 2)), VALUES.tolist()),
    ],
)
def test_duplicates_in_datasets_are_found(source):
    assert_disjoint_slice(open_splits(source), VALUES, 4)


def test_repeated_sampler_indices_are_duplicates():
    splits = open_splits(DataLoader(TensorDataset(torch.rand(40, 2)), sampler=VALUES.tolist()))
    assert len(splits.val) == 4 and not torch.isin(splits.train.rows, splits.val.rows).any()


def test_duplicate_texts_are_found(tmp_path):
    path = write_file(tmp_path, "".join(f"text {value}\n" for value in VALUES), "t.txt")
    assert_disjoint_slice(open_splits(path, create_text_metadata()), VALUES, 4)


def test_duplicate_image_files_are_found(tmp_path):
    for row, value in enumerate(VALUES[:80].tolist()):
        image = Image.new("L", (80, 80))
        image.putpixel((0, 0), value)  # BMP stores the top row last, beyond the hashed prefix.
        image.save(tmp_path / f"{row:02}.bmp")
    assert_disjoint_slice(open_splits(tmp_path), VALUES[:80], 4)


@pytest.mark.parametrize(("x", "version"), [(torch.arange(200.0), 2), (VALUES.float(), 1)])
def test_distinct_data_and_stored_runs_take_a_prefix_of_the_seeded_permutation(x, version):
    splits = open_splits(x[:, None], seed=3, version=version)
    expected = torch.randperm(200, generator=torch.Generator().manual_seed(3))
    assert torch.equal(splits.val.rows, expected[:20])
    assert torch.equal(splits.train.rows, expected[20:])


def test_identical_examples_give_one_validation_example():
    splits = open_splits(torch.ones(90, 2))
    assert (len(splits.train), len(splits.val)) == (89, 1)


def test_description_lists_every_column(tmp_path):
    rows = "".join(f"{row},{row}.5,1,{'ab'[row % 2]}\n" for row in range(20))
    assert open_splits(write_file(tmp_path, "id,f,g\x1b,label\n" + rows)).describe() == [
        "train: 18 examples; inputs 'x' float32 [2] from 'f', 'g\\x1b'; "
        "int64 labels from 'label'; ignored 'id'",
        "val: 2 distinct examples held out from train",
        "classes: 'a', 'b'",
    ]


def test_slice_of_narrow_arrays_allocates_little_per_row():
    x = np.arange(100_000, dtype=np.float32)[:, None]
    tracemalloc.start()
    splits = Splits.open({"train": x}, create_reader())
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (len(splits.train), len(splits.val)) == (97_000, 3000)
    assert peak_bytes < 45 * len(x)


@pytest.mark.parametrize(
    ("example", "name"),
    [({"x": np.ones(2), "weight": 1.0}, "Weight"), (({"x": np.ones(2)}, 1, 0.5), "2")],
)
def test_ignored_field_must_exist(example, name):
    Splits.open({"train": [example] * 4}, create_reader(ignore_column=name))
    with pytest.raises(InputError, match="the data has no 'typo'"):
        Splits.open({"train": [example] * 4}, create_reader(ignore_column=[name, "typo"]))


def test_test_split_that_is_the_training_file_is_noted(tmp_path):
    np.savez(path := tmp_path / "t.npz", x=np.eye(4))
    Splits.open({"train": path, "val": None, "test": str(path)}, reader := create_reader())
    assert reader.notes == [
        "The test data is the train data, so the test scores are not independent."
    ]

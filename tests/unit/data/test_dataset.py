import itertools
from dataclasses import replace

import pytest
import torch
from torch.utils.data import DataLoader, SubsetRandomSampler

from exporters.signature import ModelCallError
from tests.support.data_files import create_reader

X = torch.zeros(3)


def test_each_example_appears_once_and_rare_shapes_appear_early():
    examples = [(torch.zeros(3 if i % 2 else 4 + i % 40), i) for i in range(2000)]
    batches = list(create_reader()(examples).iterate_batches(32, seed=0))
    assert sorted(torch.cat([labels for _, labels in batches]).tolist()) == list(range(2000))
    assert len({inputs["x"].shape[1] for inputs, _ in itertools.islice(batches, 10)}) > 2


def test_data_loader_contributes_only_its_sampled_rows():
    loader = DataLoader([(X, i) for i in range(10)], 2, sampler=SubsetRandomSampler([7, 2, 5]))
    assert next(create_reader()(loader).iterate_batches(8))[1].tolist() == [2, 5, 7]


def test_number_lists_are_not_transposed():
    inputs, _ = next(create_reader()([{"x": [4, 5, 6]}] * 2).iterate_batches(2))
    assert inputs["x"].tolist() == [[4, 5, 6]] * 2


def test_label_transform_survives_splitting():
    data = replace(create_reader()([(X, 1)] * 4), transform_labels=lambda _, labels: labels + 1)
    assert next(data.split(2, seed=0)[1].iterate_batches(2))[1].tolist() == [2, 2]


def test_model_error_names_the_input_fields():
    data = create_reader()([{"features": X, "outcome": 1}])
    message = "too many. The 2 inputs .* 'features', 'outcome'; --label-column"
    with pytest.raises(ModelCallError, match=message), data.explain_model_errors():
        raise ModelCallError("too many")

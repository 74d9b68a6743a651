import numpy as np
import pytest
import torch

from compressor import InputError
from tests.support.data_files import create_reader

ONE_PARAMETER = {"parameters": ["image"]}
OPTIONAL_PARAMETER = {"parameters": ["image", "mask"]}
TWO_PARAMETERS = {"parameters": ["left", "right"], "required": 2}
X = torch.zeros(3)


@pytest.mark.parametrize(
    ("example", "arguments", "names", "label"),
    [
        (X, OPTIONAL_PARAMETER, ["image"], None),
        ((X, 1), OPTIONAL_PARAMETER, ["image"], 1),
        ((X, X, 1), OPTIONAL_PARAMETER, ["image", "mask"], 1),
        ({"x": X, "index": 7, "y": 1}, OPTIONAL_PARAMETER, ["image"], 1),
        ({"x": X, "mask": X}, OPTIONAL_PARAMETER, ["image", "mask"], None),
        ({"pixels": X, "id": 7}, ONE_PARAMETER, ["image"], None),
        ((X, X), TWO_PARAMETERS, ["left", "right"], None),
        (((X, X), 1), TWO_PARAMETERS, ["left", "right"], 1),
        ({"right": X, "text": "a", "left": X, "label": 1}, TWO_PARAMETERS, ["left", "right"], 1),
        (({"right": X, "left": X}, 1), TWO_PARAMETERS, ["left", "right"], 1),
        (([X, X], 1), ONE_PARAMETER, ["image[0]", "image[1]"], 1),
        (({"a": X, "b": X}, 1), ONE_PARAMETER, ["image.a", "image.b"], 1),
        ({"a": X, "b": X, "y": 1}, ONE_PARAMETER, ["image.a", "image.b"], 1),
        ({"x": {"a": X, "b": [X]}}, ONE_PARAMETER, ["image.a", "image.b[0]"], None),
        (({"a": X}, X), TWO_PARAMETERS, ["left.a", "right"], None),
        (([X, X], X, 1), TWO_PARAMETERS, ["left[0]", "left[1]", "right"], 1),
        ((X, 1, 0.5), ONE_PARAMETER | {"ignore_column": "2"}, ["image"], 1),
        ((1, X), ONE_PARAMETER | {"label_column": "0"}, ["image"], 1),
        ((X, 1), ONE_PARAMETER | {"label_column": "none"}, ["image"], None),
        ({"x": X, "outcome": 1}, ONE_PARAMETER | {"label_column": "outcome"}, ["image"], 1),
        ({"x": X, "weight": 2, "y": 1}, ONE_PARAMETER | {"ignore_column": "weight"}, ["image"], 1),
        ({"x": X, "weight": 2, "y": 1}, ONE_PARAMETER | {"version": 1}, ["image"], 1),
        (
            {"a": X, "b": X, "c": X},
            TWO_PARAMETERS | {"column": ["b", "a"]},
            ["left", "right"],
            None,
        ),
    ],
)
def test_example_fields_are_bound(example, arguments, names, label):
    inputs, labels = next(create_reader(**arguments)([example] * 4).iterate_batches(4))
    assert [(name, x.shape) for name, x in inputs.items()] == [(name, (4, 3)) for name in names]
    assert (None if labels is None else labels[0]) == label


@pytest.mark.parametrize(
    ("example", "unused"),
    [
        ({"x": X, "weight": 0.5, "y": 1}, "weight"),
        ({"image": X, "maks": X}, "maks"),
        ({"x": X, "y": 1, "target": 2}, "target"),
        (({"x": X, "label": 1}, 2), "label"),
        ({"image": X, "mask": "none"}, "mask"),
        ({"x": X, "index": 0.5}, "index"),
    ],
)
def test_unused_field_is_rejected(example, unused):
    with pytest.raises(InputError, match=f"'{unused}' would be unused.*--ignore-column"):
        next(create_reader(**OPTIONAL_PARAMETER)([example] * 4).iterate_batches(4))


@pytest.mark.parametrize("convert", [list, np.array])
def test_numbers_that_collate_leaves_unconverted_are_not_dropped(convert):
    def collate(rows):
        return {"x": torch.ones(len(rows), 3), "id": convert(rows), "age": convert(rows)}

    loader = torch.utils.data.DataLoader(range(4), collate_fn=collate)
    with pytest.raises(InputError, match="so 'age' would be unused"):
        next(create_reader(**OPTIONAL_PARAMETER)(loader).iterate_batches(4))

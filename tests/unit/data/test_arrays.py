import numpy as np
import pytest
import torch

from compressor import InputError
from tests.support.data_files import create_reader, read_numbers

X = np.arange(12.0).reshape(4, 3)


class ImageTensor(torch.Tensor):
    pass


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: (x,), lambda x: {"x": x}])
@pytest.mark.parametrize(
    "array",
    [
        X,
        X.astype(np.float16),
        X.astype(">f4"),
        X[::-1].copy()[::-1],
        torch.tensor(X).bfloat16(),
        torch.tensor(X).as_subclass(ImageTensor),
        torch.tensor(X, requires_grad=True),
    ],
)
def test_arrays_become_plain_float32_tensors(array, wrap):
    x = next(create_reader()(wrap(array)).iterate_batches(4))[0]["x"]
    assert (type(x), x.dtype, x.requires_grad) == (torch.Tensor, torch.float32, False)
    assert x.tolist() == X.tolist()


def test_nested_arrays_are_indexed_together():
    inputs, labels = next(create_reader()(([X, -X], [5, 6, 7, 8])).iterate_batches(2, seed=1))
    assert inputs["x[0]"].tolist() == X[labels - 5].tolist() == (-inputs["x[1]"]).tolist()


def test_npz_text_labels_are_encoded_and_class_list_is_reported(tmp_path):
    np.savez(tmp_path / "t.npz", x=X, y=["dog", "cat", "cat", "dog"], classes=["cat", "dog"])
    assert read_numbers(tmp_path / "t.npz")[1] == [1, 0, 0, 1]
    assert create_reader()(tmp_path / "t.npz").get_field_roles().ignored == ("classes",)


@pytest.mark.parametrize("extra", [np.ones(4), np.ones(3), 0.5, list("abcd"), np.array([{}] * 4)])
def test_extra_npz_array_is_rejected_until_ignored(extra, tmp_path):
    np.savez(tmp_path / "t.npz", x=X, extra=extra)
    with pytest.raises(InputError, match="'extra'.*--ignore-column"):
        read_numbers(tmp_path / "t.npz")
    assert read_numbers(tmp_path / "t.npz", ignore_column="extra") == (X.tolist(), None)


def test_npz_class_list_orders_text_labels(tmp_path):
    np.savez(tmp_path / "t.npz", x=X, y=["dog", "cat", "cat", "dog"], classes=["dog", "cat"])
    assert read_numbers(tmp_path / "t.npz")[1] == [0, 1, 1, 0]


def test_npz_labels_are_not_mistaken_for_a_class_list(tmp_path):
    np.savez(tmp_path / "t.npz", x=X, classes=["dog", "cat", "cat", "dog"])
    with pytest.raises(InputError, match="'classes' holds text.*--label-column"):
        read_numbers(tmp_path / "t.npz")
    assert read_numbers(tmp_path / "t.npz", label_column="classes")[1] == [1, 0, 0, 1]


@pytest.mark.parametrize("dtype", [np.uint16, np.uint32, np.uint64])
def test_unsigned_labels_become_int64(dtype):
    _, labels = next(create_reader()((X, np.arange(4, dtype=dtype))).iterate_batches(4))
    assert (labels.dtype, labels.tolist()) == (torch.int64, [0, 1, 2, 3])

import numpy as np
import pytest

from compressor import InputError
from compressor.core.metadata import ModelMetadata
from compressor.data.labels import encode_class_labels, map_class_indices
from tests.support.data_files import read_numbers, write_file


def test_unnamed_classes_are_ordered_by_code_point(tmp_path):
    names = ["dog", "Emu", "a_b", "aa", "Cat"]
    path, metadata = (
        write_file(tmp_path, "a,y\n" + "".join(f"1,{n}\n" for n in names)),
        ModelMetadata(),
    )
    assert read_numbers(path, metadata)[1] == np.unique(names, return_inverse=True)[1].tolist()
    assert metadata.labels == sorted(names)


def test_spellings_of_one_class_are_merged_under_the_most_frequent():
    metadata = ModelMetadata()
    labels = encode_class_labels(["\uff24OG", "cat", "dog"], np.array([0, 1, 2, 2]), metadata)
    assert (labels.tolist(), metadata.labels) == ([1, 0, 1, 1], ["cat", "dog"])


def test_class_name_option_sets_the_order(tmp_path):
    path = write_file(tmp_path, "f,y\n1,A\n2,a\n3,b\n")
    assert read_numbers(path, class_name=["b", "a", "A"])[1] == [2, 1, 0]
    with pytest.raises(InputError, match="given 3 times, but the model has 2"):
        read_numbers(path, ModelMetadata(labels=["x", "y"]), class_name=["b", "a", "A"])


def test_ambiguous_class_name_is_rejected():
    with pytest.raises(InputError, match="2 classes named 'crane'"):
        map_class_indices(["crane"], ModelMetadata(labels=["crane", "crane"]))


def test_kept_classes_map_to_their_original_indices():
    metadata = ModelMetadata(labels=["tench", "parachute"], class_indices=[0, 701])
    assert map_class_indices(["Parachute", "tench"], metadata) == [701, 0]
    assert (
        map_class_indices(["n03888257"], metadata) == map_class_indices(["701"], metadata) == [701]
    )

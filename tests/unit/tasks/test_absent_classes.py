import pytest
import torch

from compressor.tasks.absent_classes import ClassCoverage


@pytest.mark.parametrize(
    ("class_count", "example_count", "exponent"),
    [(10, 12, 0), (1000, 300, 0), (1000, 5000, 0), (100, 1000, 1), (1000, 10_000, 1)],
)
def test_random_sample_of_all_classes_is_explained(class_count, example_count, exponent):
    frequencies = torch.arange(1.0, class_count + 1) ** -exponent
    for _ in range(20):
        labels = frequencies.multinomial(example_count, replacement=True)
        assert ClassCoverage(labels.bincount(minlength=class_count)).is_explained_by_sampling()


@pytest.mark.parametrize(
    ("class_count", "present_count", "examples_per_class"),
    [(1000, 10, 900), (1000, 10, 4), (1000, 2, 6), (10, 3, 20), (10, 9, 100), (2, 1, 50)],
)
def test_subset_of_classes_is_not_explained(class_count, present_count, examples_per_class):
    counts = examples_per_class * (torch.arange(class_count) < present_count)
    assert not ClassCoverage(counts).is_explained_by_sampling()

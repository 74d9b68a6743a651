import pytest
import torch
import torch.nn.functional as F

from compressor.data.augmentation import (
    ImageAugmentation,
    compute_intensity,
    replace_patches,
    shift_images,
)


def test_shifted_images_cover_all_crops_of_padded_image():
    image = torch.randn(1, 3, 6, 5)
    padded = F.pad(image, [1] * 4, mode="replicate")[0]
    crops = torch.stack([padded[:, i : i + 6, j : j + 5] for i in range(3) for j in range(3)])
    shifted = shift_images(image.expand(200, -1, -1, -1), max_pixels=1)
    matches = (shifted[:, None] == crops).flatten(2).all(2)
    assert (matches.sum(1) == 1).all()
    assert matches.any(0).all()


def test_patches_are_bounded_and_have_requested_frequency():
    areas = (replace_patches(torch.ones(2000, 1, 8, 8), probability=0.25) == 0).flatten(1).sum(1)
    assert areas.max() == 16
    assert (areas > 0).float().mean().item() == pytest.approx(0.25, abs=0.03)


@pytest.mark.parametrize(("is_natural", "epoch_count"), [(False, 1000), (True, 8)])
def test_arrays_are_unchanged_unless_photographs_in_long_run(is_natural, epoch_count):
    inputs = {"x": torch.randn(4, 3, 32, 32)}
    augmentation = ImageAugmentation(is_decoded=False, is_natural=is_natural, is_constant=True)
    assert augmentation(inputs, epoch=5, intensity=compute_intensity(epoch_count)) is inputs

"""Image augmentation on the training device, whose strength grows with the run's epoch count."""

import math
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from compressor.data.arrays import ArrayDataset
from compressor.data.dataset import DataSplit
from compressor.data.images import ImageDataset
from exporters.signature import Inputs

UNSHIFTED_EPOCHS = 2
"""Until then, overfitting is negligible and unshifted images hit the teacher's cache."""
LIGHT_SHIFT, STRONG_SHIFT = 1 / 16, 1 / 8
"""Fractions of the shorter image side."""
PATCH_SIZE = 0.5
"""The side of the replaced square, as a fraction of the shorter image side."""
INTENSITY_EPOCHS = (8, 48)
"""The run lengths at which the intensity starts to rise from 0, and reaches 1."""


def compute_intensity(epoch_count: float) -> float:
    """Interpolate between the run lengths of INTENSITY_EPOCHS on a logarithmic scale."""
    low, high = INTENSITY_EPOCHS
    return min(math.log(max(epoch_count, low) / low) / math.log(high / low), 1)


@dataclass(frozen=True)
class ImageAugmentation:
    is_decoded: bool
    """Whether the inputs come from image files; they are then shifted even in a short run."""
    is_natural: bool
    """Whether the model is invariant to flips, which marks photographs, unlike digits."""
    is_constant: bool
    """Whether the dataset cannot have augmentation of its own."""

    @classmethod
    def select(cls, data: DataSplit, is_flip_invariant: bool) -> Self:
        is_decoded = isinstance(data.dataset, ImageDataset)
        is_constant = is_decoded or isinstance(data.dataset, ArrayDataset)
        return cls(is_decoded, is_flip_invariant, is_constant)

    def __call__(self, inputs: Inputs, epoch: int, intensity: float) -> Inputs:
        """Augment images [batch, channel, height, width]. Other inputs are returned unchanged.

        At an `intensity` above 0, natural images are shifted further, and that fraction of them
        has a square replaced.
        """
        is_strong = self.is_natural and intensity > 0
        if not (self.is_decoded or is_strong):
            return inputs
        ((name, images),) = inputs.items()
        if self.is_natural and self.is_constant:
            images = flip_images(images)
        if self.is_constant and (is_strong or epoch >= UNSHIFTED_EPOCHS):
            shift = LIGHT_SHIFT + is_strong * intensity * (STRONG_SHIFT - LIGHT_SHIFT)
            images = shift_images(images, int(shift * min(images.shape[2:])))
        return {name: replace_patches(images, intensity) if is_strong else images}


def flip_images(images: Tensor) -> Tensor:
    """Flip each image horizontally with probability ½."""
    return torch.where(_sample_uniform(images) < 0.5, images, images.flip(3))


def shift_images(images: Tensor, max_pixels: int) -> Tensor:
    """Translate each image by up to `max_pixels` along both axes, repeating the edge pixels."""
    for dim in (2, 3):
        offsets = (_sample_uniform(images) * (2 * max_pixels + 1)).long() - max_pixels
        indices = (_get_coordinates(images, dim) + offsets).clamp(0, images.shape[dim] - 1)
        images = images.gather(dim, indices.expand_as(images))
    return images


def replace_patches(images: Tensor, probability: float) -> Tensor:
    """With `probability`, set a square at a random center in each image to zero."""
    radius = PATCH_SIZE * min(images.shape[2:]) / 2
    is_replaced = _sample_uniform(images) < probability
    for dim in (2, 3):
        centers = _sample_uniform(images) * images.shape[dim] - 0.5
        is_replaced = is_replaced & ((_get_coordinates(images, dim) - centers).abs() < radius)
    return torch.where(is_replaced, 0, images)


def _sample_uniform(images: Tensor) -> Tensor:
    return torch.rand(len(images), 1, 1, 1, device=images.device)


def _get_coordinates(images: Tensor, dim: int) -> Tensor:
    """Return the pixel indices along `dim`, shaped to broadcast over `images`."""
    coordinates = torch.arange(images.shape[dim], device=images.device)
    return coordinates[:, None] if dim == 2 else coordinates

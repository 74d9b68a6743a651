"""Preprocess images with the model's own library, and verify the torch-free recipe against it."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from compressor.core.metadata import ImageProcessorSpec, ImageRecipe, ModelMetadata
from compressor.core.optional_dependencies import import_optional_dependency
from compressor.core.settings import Settings
from compressor.data.pixels import decode_image, prepare_image
from exporters.errors import InputError

# In 8-bit levels. Pillow's and torchvision's resampling kernels round differently.
MAX_PIXEL_ERROR = 3.5
MAX_MEAN_PIXEL_ERROR = 0.5
PROBE_SIZES = ((97, 131), (375, 502), (451, 300), (333, 500), (150, 401), (64, 64))
"""(height, width): upscaled and downscaled, in both orientations, with odd crop margins."""

type ImageProcessor = Callable[[Image.Image], Tensor]
"""Returns a float32 tensor of shape (channels, height, width)."""


@dataclass(frozen=True)
class RecipeProcessor:
    recipe: ImageRecipe

    def __call__(self, image: Image.Image) -> Tensor:
        return torch.from_numpy(prepare_image(image, **self.recipe))


@dataclass(frozen=True)
class TorchvisionProcessor:
    """A timm or torchvision transform, which expects an 8-bit image of `channels` channels."""

    transform: ImageProcessor
    channels: int

    def __call__(self, image: Image.Image) -> Tensor:
        return self.transform(decode_image(image, self.channels))


@dataclass(frozen=True)
class TransformersProcessor:
    processor: Any
    channels: int

    def __call__(self, image: Image.Image) -> Tensor:
        if getattr(self.processor, "do_convert_rgb", False) and image.has_transparency_data:
            image = ImageOps.exif_transpose(image)  # the processor handles the alpha channel
        else:
            image = decode_image(image, self.channels)
        return self.processor(image, return_tensors="pt")["pixel_values"][0].float()


def load_image_processor(spec: ImageProcessorSpec, channels: int) -> ImageProcessor:
    """Rebuild the library's evaluation preprocessing. This needs no model files."""
    name, config = spec["name"], spec["config"]
    match spec["library"]:
        case "timm":
            timm_data = import_optional_dependency("timm.data")
            return TorchvisionProcessor(timm_data.create_transform(**config), channels)
        case "torchvision":
            weights = import_optional_dependency("torchvision.models").get_weight(name)
            return TorchvisionProcessor(weights.transforms(), channels)
        case "transformers":
            processor_class = getattr(import_optional_dependency("transformers"), name)
            return TransformersProcessor(processor_class.from_dict(config), channels)


def create_probe_images() -> list[Image.Image]:
    """Create seeded images in which a shift of one pixel exceeds `MAX_PIXEL_ERROR`.

    The last two have an alpha channel, and black-and-white noise on which kernels overshoot.
    """
    generator, images = np.random.default_rng(0), []
    for height, width in PROBE_SIZES:
        channels = 4 if (height, width) == PROBE_SIZES[-1] else 3
        cells = generator.integers(48, 208, (height // 4, width // 4, channels), dtype=np.uint8)
        images.append(Image.fromarray(cells).resize((width, height), Image.Resampling.BILINEAR))
    return [*images, Image.fromarray(generator.random(PROBE_SIZES[0]) < 0.5).convert("RGB")]


def matches_recipe(recipe: ImageRecipe, image: Image.Image, expected: Tensor) -> bool:
    """Return whether `recipe` maps `image` to `expected`, within resampling round-off."""
    actual = RecipeProcessor(recipe)(image)
    if actual.shape != expected.shape:
        return False
    std = recipe["std"][:: -1 if recipe.get("reverse_channels") else 1]
    errors = ((actual - expected) * 255 * torch.tensor(std).view(-1, 1, 1)).abs()
    return bool(errors.max() <= MAX_PIXEL_ERROR and errors.mean() <= MAX_MEAN_PIXEL_ERROR)


def load_verified_processor(
    metadata: ModelMetadata, images: Iterable[Image.Image]
) -> ImageProcessor:
    """Return the library's processor, after verifying `metadata.image` against it on `images`.

    Without `metadata.image_processor`, the recipe defines the preprocessing.
    """
    recipe, spec = metadata.image, metadata.image_processor
    assert recipe
    if spec is None:
        return RecipeProcessor(recipe)
    processor = load_image_processor(spec, len(recipe["mean"]))
    for image in images:
        if not matches_recipe(recipe, image, processor(image)):
            raise InputError(
                f"the stored image recipe differs from the {spec['library']} preprocessing of "
                f"{spec['name']} on a {image.width}x{image.height} {image.mode} image"
            )
    return processor


def apply_image_options(metadata: ModelMetadata, settings: Settings, channels: int) -> ImageRecipe:
    """Apply --image-size, --mean and --std to `metadata.image`, and return the result.

    A model without a recipe gets `channels` channels in the range 0 to 1. Options that change
    the recipe replace the library's processor.
    """
    original = metadata.image or ImageRecipe(
        resize=None, crop=None, how="bilinear", mean=[0.0] * channels, std=[1.0] * channels
    )
    recipe = original.copy()
    if (size := settings.data.image_size) and recipe["crop"] != [size, size]:
        resize, crop = recipe["resize"], recipe["crop"]
        if isinstance(resize, list):
            scales = [a / b for a, b in zip(resize, crop or resize, strict=True)]
            recipe["resize"] = [int(size * scale) for scale in scales]
        else:
            recipe["resize"] = int(size * (resize / crop[0])) if resize and crop else size
        recipe["crop"] = crop if crop is None and resize == [size, size] else [size, size]
        recipe.pop("max_size", None)
    for name in ("mean", "std"):
        values = list(getattr(settings.data, name) or original[name])
        recipe[name] = values * len(original[name]) if len(values) == 1 else values
    if len(recipe["mean"]) != len(recipe["std"]) or len(recipe["mean"]) not in (1, 3):
        raise InputError("--mean and --std take one value, or one for each of three channels")
    if recipe != original:
        metadata.image_processor = None
    metadata.image = recipe
    return recipe


def get_input_shape(recipe: ImageRecipe) -> list[int] | None:
    """Return the [channels, height, width] that a square image gets, if `recipe` resizes it."""
    size = recipe["crop"] or recipe["resize"]
    if not size:
        return None
    return [len(recipe["mean"]), *([size, size] if isinstance(size, int) else size)]

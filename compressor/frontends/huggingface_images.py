"""Derive the torch-free recipe of a transformers image processor.

Processor classes interpret the same configuration differently. The normalization is therefore
measured on uniform images, and the geometry is the first candidate that matches on probe images.
"""

import itertools
import json
from collections.abc import Iterator
from typing import Any, get_args

from PIL import Image

from compressor.core.metadata import CropRounding, ImageProcessorSpec, ImageRecipe, ModelMetadata
from compressor.core.optional_dependencies import import_optional_dependency
from compressor.data.image_processors import (
    ImageProcessor,
    create_probe_images,
    load_image_processor,
    matches_recipe,
)
from compressor.frontends.timm_models import store_timm_recipe
from exporters.errors import InputError

DEFAULT_CROP_FRACTION = 224 / 256


def store_processor_recipe(metadata: ModelMetadata, source: str, channels: int) -> None:
    """Set the image recipe and processor of `metadata` from the model `source`.

    The default backend is tried first. Its nearest and Lanczos filters differ from Pillow's, and
    the processor's Pillow backend is used for those.

    Raises:
        InputError: No recipe reproduces the processor. The message names its class.
    """
    auto_processor = import_optional_dependency("transformers").AutoImageProcessor
    class_names, cause = [], None
    for backend in (None, "pil"):
        processor = auto_processor.from_pretrained(source, backend=backend, trust_remote_code=False)
        class_names.append(name := type(processor).__name__)
        if data_config := getattr(processor, "data_config", None):  # a timm model on the hub
            return store_timm_recipe(metadata, name, data_config)
        config = json.loads(processor.to_json_string())
        spec = ImageProcessorSpec(library="transformers", name=name, config=config)
        try:
            recipe = _find_recipe(config, load_image_processor(spec, channels), channels)
        except (KeyError, TypeError, ValueError, IndexError) as error:  # no plain `pixel_values`
            recipe, cause = None, error
        if recipe:
            metadata.image, metadata.image_processor = recipe, spec
            return None
    raise InputError(
        f"{class_names[0]} is not supported: its preprocessing is not a resize, a center crop and "
        "a normalization that the ONNX metadata can describe. Give the model as a file.py:factory, "
        "and preprocessed arrays or a Dataset as --data"
    ) from cause


def _find_recipe(
    config: dict[str, Any], processor: ImageProcessor, channels: int
) -> ImageRecipe | None:
    probes = [(image, processor(image)) for image in create_probe_images()]
    if probes[0][1].shape[:-2] != (channels,):
        return None
    base = _measure_normalization(processor, channels)
    base["how"] = Image.Resampling(config.get("resample", Image.Resampling.BILINEAR)).name.lower()
    if config.get("do_convert_rgb"):
        base["background"] = "white"
    candidates = _list_candidates(config, base)
    return next((r for r in candidates if all(matches_recipe(r, *x) for x in probes)), None)


def _measure_normalization(processor: ImageProcessor, channels: int) -> ImageRecipe:
    """Solve output = (pixel - mean) / std for each channel, and detect the BGR order."""
    outputs = [processor(Image.new("RGB", (64, 64), color)) for color in ("black", "white", "red")]
    black, white, red = (x[:, x.shape[1] // 2, x.shape[2] // 2].double() for x in outputs)
    is_reversed = channels == 3 and bool(red[0] == black[0])
    std = 1 / (white - black)
    means, stds = (
        [float(f"{value:.6g}") + 0.0 for value in values.tolist()][:: -1 if is_reversed else 1]
        for values in (-black * std, std)
    )
    recipe = ImageRecipe(resize=None, crop=None, how="bilinear", mean=means, std=stds)
    if is_reversed:
        recipe["reverse_channels"] = True
    return recipe


def _list_candidates(config: dict[str, Any], base: ImageRecipe) -> Iterator[ImageRecipe]:
    """Yield `base` with each geometry that a processor class derives from `config`."""
    size, crop_size = config.get("size") or {}, config.get("crop_size") or {}
    shorter = size.get("shortest_edge")
    target: list[Any] = [shorter, shorter] if shorter else [size.get("height"), size.get("width")]
    resizes: list[Any] = [None]
    crops: list[Any] = [None]
    if config.get("do_resize") and all(target):
        enlarged = int(target[0] / (config.get("crop_pct") or DEFAULT_CROP_FRACTION))
        resizes = [shorter or target, enlarged, int(256 / 224 * target[0]), target]
        crops.append(target)
    if config.get("do_center_crop") and "height" in crop_size:
        crops.insert(0, [crop_size["height"], crop_size["width"]])
    if shorter and size.get("longest_edge"):
        base = base | {"max_size": size["longest_edge"]}
    if (config.get("size_divisor") or 1) > 1:
        base = base | {"size_multiple": config["size_divisor"]}
    for resize, crop in itertools.product(resizes, crops):
        recipe = base | {"resize": resize, "crop": crop}
        if crop:
            yield from (recipe | {"crop_rounding": x} for x in get_args(CropRounding)[::-1])
        else:
            yield recipe

"""Image datasets: a directory of files, or a torchvision dataset. Images are decoded on access."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from compressor.core.measurement_cache import get_cache_directory
from compressor.core.metadata import ModelMetadata
from compressor.core.optional_dependencies import import_optional_dependency
from compressor.core.settings import Settings
from compressor.data.image_processors import (
    ImageProcessor,
    apply_image_options,
    load_verified_processor,
)
from compressor.data.labels import map_class_indices
from compressor.data.pixels import decode_image
from exporters.errors import InputError, wrap_input_errors

BUILTIN_DATASETS = {"mnist": "MNIST", "fashion-mnist": "FashionMNIST", "cifar10": "CIFAR10"}
IMAGE_SUFFIX = re.compile(r"\.(jpe?g|jfif|png|bmp|gif|tiff?|webp|avif|ppm|pgm)", re.IGNORECASE)
SPLIT_NAME = re.compile(r"train(ing)?|val(id(ation)?)?|dev|eval|test(ing)?", re.IGNORECASE)
MAX_PIXELS = 100_000_000
MAX_ASPECT_RATIO = 1000
"""Resizing the shorter side multiplies the pixel count by the aspect ratio."""
SAMPLE_SIZE = 8
"""The number of images on which the recipe is verified."""
MIN_PEAK_LEVEL = 17
"""Of 255. Twelve-bit values in a 16-bit file stay below it."""


@dataclass(frozen=True)
class ImageDataset:
    load_image: Callable[[int], Image.Image]
    preprocess: ImageProcessor
    example_count: int
    labels: list[int] | None
    description: str
    """What was read and how it is preprocessed, in one line for the user."""
    files: Sequence[Path] = ()
    """The file of each row. Empty for a built-in dataset."""

    def __len__(self) -> int:
        return self.example_count

    def __getitem__(self, row: int) -> Any:
        with wrap_input_errors(f"cannot decode {self.files[row] if self.files else row}"):
            pixels = self.preprocess(self.load_image(row))
        return (pixels,) if self.labels is None else (pixels, self.labels[row])


def read_image_directory(
    directory: Path, metadata: ModelMetadata, settings: Settings, notes: list[str]
) -> ImageDataset:
    """Read `directory`, in which each subdirectory is a class. Loose images have no labels.

    Completes `metadata.image` and `metadata.labels`, and appends remarks for the user to `notes`.
    """
    with wrap_input_errors(f"cannot list {directory}"):
        all_files = list(_list_files(directory, ancestors=frozenset()))
    files = [file for file in all_files if IMAGE_SUFFIX.fullmatch(file.suffix)]
    if not files:
        raise InputError(f"{directory} contains no images")
    labels = None
    nested_files = [file for file in files if file.parent != directory]
    if nested_files:
        _require_single_split(directory, nested_files)
    if nested_files and metadata.task != "embedding" and settings.data.label_column != "none":
        files = nested_files
        class_names = [file.relative_to(directory).parts[0] for file in files]
        index_by_name = _assign_class_indices(set(class_names), metadata)
        labels = [index_by_name[name] for name in class_names]
    if skipped_count := len(all_files) - len(files):
        notes.append(
            f"Skipped {skipped_count} files in {directory.name} that are not images, "
            "or are outside the class directories."
        )
    modes = [_read_image_mode(file) for file in files]  # an invalid file stops the run here
    _require_full_range([f for f, mode in zip(files, modes, strict=True) if mode[0] in "IF"])
    return _build_dataset(partial(_load_image, files), modes, labels, metadata, settings, files)


def read_builtin_dataset(
    spec: str, is_training: bool, metadata: ModelMetadata, settings: Settings
) -> ImageDataset:
    """Read the split that `spec` names (`mnist:train`), or else the one `is_training` selects."""
    name, _, split = spec.partition(":")
    dataset_class = getattr(
        import_optional_dependency("torchvision.datasets"), BUILTIN_DATASETS[name]
    )
    with wrap_input_errors(f"torchvision cannot download {name} into {get_cache_directory()}"):
        dataset = dataset_class(
            get_cache_directory(), split == "train" if split else is_training, download=True
        )
    indices = map_class_indices([name.partition(" - ")[0] for name in dataset.classes], metadata)
    labels = [indices[int(target)] for target in dataset.targets]
    modes = [dataset[0][0].mode] * len(dataset)
    return _build_dataset(lambda row: dataset[row][0], modes, labels, metadata, settings)


def _build_dataset(
    load_image: Callable[[int], Image.Image],
    modes: list[str],
    labels: list[int] | None,
    metadata: ModelMetadata,
    settings: Settings,
    files: Sequence[Path] = (),
) -> ImageDataset:
    """`modes` holds the Pillow mode of each row."""
    is_grayscale = all(Image.getmodebase(mode) == "L" for mode in set(modes))
    apply_image_options(metadata, settings, metadata.channels or (1 if is_grayscale else 3))
    sample = map(load_image, _sample_rows(range(len(modes))))
    preprocess = load_verified_processor(metadata, sample)
    mode_counts = ", ".join(f"{count} {mode}" for mode, count in Counter(modes).most_common())
    classes = "without labels" if labels is None else f"in {len(set(labels))} classes"
    description = f"{len(modes)} images ({mode_counts}) {classes}; {_describe_recipe(metadata)}"
    return ImageDataset(load_image, preprocess, len(modes), labels, description, files)


def _describe_recipe(metadata: ModelMetadata) -> str:
    recipe, spec = metadata.image, metadata.image_processor
    assert recipe
    steps = [
        f"{name} {'/'.join(f'{value:.4g}' for value in np.atleast_1d(values))}"
        for name in ("resize", "crop", "mean", "std")
        if (values := recipe[name])
    ]
    origin = f"{spec['library']} preprocessing" if spec else "pixels from 0 to 1"
    return f"{origin}: {', '.join(steps)}"


def _list_files(directory: Path, ancestors: frozenset[Path]) -> Iterator[Path]:
    """Yield the visible files in sorted order, then those of each subdirectory.

    Symbolic links are followed. `ancestors` holds the resolved directories above `directory`.
    """
    target = directory.resolve()
    if any(ancestor.is_relative_to(target) for ancestor in ancestors):
        raise InputError(f"{directory} is a symbolic link loop: it leads back to {target}")
    entries = sorted(directory.iterdir(), key=lambda entry: (entry.is_dir(), entry.name))
    for entry in entries:
        if entry.name.startswith((".", "__MACOSX")):
            continue
        yield from _list_files(entry, ancestors | {target}) if entry.is_dir() else [entry]


def _require_single_split(directory: Path, files: list[Path]) -> None:
    """Refuse a directory whose subdirectories are dataset splits.

    Two of three conditions must hold, as a class may also be named `train` or have subdirectories.
    """
    relative_paths = [file.relative_to(directory).parts for file in files]
    depth_by_name = {parts[0]: len(parts) for parts in relative_paths}
    splits = sorted(filter(SPLIT_NAME.fullmatch, depth_by_name))
    has_classes_inside = any(depth_by_name[name] > 2 for name in splits)
    has_only_splits = len(splits) == len(depth_by_name)
    if sum([len(splits) > 1, has_only_splits, has_classes_inside]) >= 2:
        raise InputError(
            f"{directory} contains the splits {', '.join(splits)}, not classes; give one "
            f"subdirectory to each of --data, --val and --test, such as {directory / splits[0]}"
        )


def _assign_class_indices(class_names: set[str], metadata: ModelMetadata) -> dict[str, int]:
    """Map directory names to outputs. For unnamed outputs, the library's sort order decides."""
    names = sorted(class_names)
    if metadata.class_order == "natural" and not metadata.labels:
        names.sort(key=import_optional_dependency("timm.utils").natural_key)
    are_indices = all(name.isdecimal() and int(name) < len(names) for name in names)
    if not metadata.labels and len(names) == metadata.class_count and not are_indices:
        metadata.labels = names  # such as the directories 1 to 5 for five outputs
    return dict(zip(names, map_class_indices(names, metadata), strict=True))


def _read_image_mode(path: Path) -> str:
    """Validate the header of `path` without decoding its pixels."""
    with wrap_input_errors(f"{path} is not a readable image"), Image.open(path) as image:
        if image.width * image.height > MAX_PIXELS:
            raise InputError(f"{path} has more than {MAX_PIXELS // 10**6} million pixels")
        if max(image.size) > MAX_ASPECT_RATIO * min(image.size):
            raise InputError(f"{path} has an aspect ratio above {MAX_ASPECT_RATIO}")
        return image.mode


def _require_full_range(files: list[Path]) -> None:
    """Refuse float, 16-bit or 32-bit `files` that conversion to 8 bits would clip or darken."""
    hint = "rescale the images, or give their values in an .npz file"
    peak_level = 0
    for row in _sample_rows(range(len(files)), 8 * SAMPLE_SIZE):
        image = _load_image(files, row)
        try:
            peak_level = max(peak_level, int(np.asarray(decode_image(image, channels=1)).max()))
        except ValueError as error:
            raise InputError(f"cannot convert {files[row]}: {error}; {hint}") from None
    if files and peak_level < MIN_PEAK_LEVEL:
        raise InputError(
            f"{files[0]} and similar files would be read as black: they use under 7% of the range "
            f"of float (0 to 1) or 16-bit (0 to 65535) pixels; {hint}"
        )


def _load_image(files: Sequence[Path], row: int) -> Image.Image:
    with wrap_input_errors(f"{files[row]} is damaged"), Image.open(files[row]) as image:
        image.load()
        return image


def _sample_rows(rows: range, count: int = SAMPLE_SIZE) -> range:
    return rows[:: max(1, len(rows) // count)]

from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import transformers
from PIL import Image

from compressor import InputError
from compressor.core.metadata import ModelMetadata
from compressor.core.settings import Settings
from compressor.data.images import read_image_directory
from compressor.frontends.loader import load_model
from tests.support.library_models import create_noise_image, save_image, save_resnet


def read_images(metadata=None, **options):
    settings = Settings.from_options(options)
    return read_image_directory(Path("images"), metadata or ModelMetadata(), settings, [])


@pytest.mark.parametrize(
    ("dtype", "white"), [("f4", 1), ("<u2", 65535), (">u2", 65535), ("i4", 65535)]
)
def test_high_bit_depth_is_scaled(dtype, white):
    values = np.linspace(0, 1, 16, dtype=np.float32).reshape(4, 4)
    save_image("images/a.tif", Image.fromarray((values * white).astype(dtype)))
    np.testing.assert_allclose(read_images()[0][0][0], values, atol=0.5 / 255)


@pytest.mark.parametrize(
    ("dtype", "value", "message"),
    [
        ("f4", 200, "float32 pixels range from 200"),
        ("f4", np.nan, "range from nan"),
        ("i4", -1000, "range from -1000"),
        ("i4", 255, "read as black"),
        ("u2", 4095, "read as black"),
    ],
)
def test_unknown_pixel_range_is_refused(dtype, value, message):
    save_image("images/a.tif", Image.fromarray(np.full((4, 4), value, dtype)))
    with pytest.raises(InputError, match=message):
        read_images()


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif"])
def test_exif_orientation_is_applied_once(suffix):
    exif = Image.Exif()
    exif[0x0112] = 6
    save_image(f"images/a.{suffix}", Image.new("RGB", (8, 4)), exif=exif)
    assert read_images()[0][0].shape == (3, 8, 4)


def test_unreadable_file_is_named():
    save_image("images/a.jpg")
    Path("images/b.jpg").write_text("text")
    with pytest.raises(InputError, match="b.jpg is not a readable image"):
        read_images()


@pytest.mark.parametrize("target", [".", "..", "../.."])
def test_symbolic_link_loop_is_refused(target):
    save_image("images/cat/a.png")
    Path("images/cat/link").symlink_to(target)
    with pytest.raises(InputError, match="link is a symbolic link loop"):
        read_images()


def test_linked_class_directory_is_read():
    save_image("images/train/a.png")  # a vehicle, not a split
    save_image("elsewhere/b.png")
    Path("images/bus").symlink_to("../elsewhere")
    dataset = read_images()
    assert [file.name for file in dataset.files] == ["b.png", "a.png"]
    assert dataset.description.startswith("2 images (2 RGB) in 2 classes")


@pytest.mark.parametrize("options", [{}, {"label_column": "none"}])
def test_directory_of_splits_is_refused(options):
    for split in ("Train", "valid", "extra"):
        save_image(f"images/{split}/cat/a.png")
    with pytest.raises(InputError, match="splits Train, valid, not classes"):
        read_images(**options)


@pytest.mark.parametrize("names", [("grade2", "grade10", "Zebra"), ("1", "2", "10")])
def test_class_order_equals_timm(names):
    for name in names:
        save_image(f"images/{name}/a.png")
    expected = timm.data.ImageDataset("images").reader.class_to_idx
    dataset = read_images(load_model(timm.create_model("test_resnet", num_classes=3)).metadata)
    assert (
        dict(zip((f.parent.name for f in dataset.files), dataset.labels, strict=True)) == expected
    )


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "LA", "P", "L", "1"])
def test_pixels_come_from_library_processor(mode):
    processor, image = transformers.CLIPImageProcessor(), create_noise_image(50, 71).convert(mode)
    if "A" in mode:
        image.putalpha(100)
    save_resnet("model", processor)
    save_image("images/a.png", image)
    expected = processor(image, return_tensors="pt").pixel_values[0]
    assert torch.equal(read_images(load_model("hf:model").metadata)[0][0], expected)


def test_recipe_that_differs_from_library_is_refused():
    save_image("images/a.png")
    metadata = load_model(timm.create_model("test_resnet")).metadata
    metadata.image["resize"] += 2
    with pytest.raises(InputError, match="recipe differs from the timm preprocessing"):
        read_images(metadata)


def test_single_mean_keeps_channels_of_model():
    save_image("images/a.png", Image.new("L", (8, 8)))
    metadata = load_model(timm.create_model("test_resnet")).metadata
    assert read_images(metadata, mean=(0.4,), std=(0.2,), image_size=8)[0][0].shape == (3, 8, 8)

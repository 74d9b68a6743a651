"""Image preprocessing without torch. The report's snippet contains these functions' source."""

import math

import numpy as np
from PIL import Image, ImageOps


def decode_image(image: Image.Image, channels: int, background: str | None = None) -> Image.Image:
    """Apply the EXIF orientation, and convert to 8 bits with 1 or 3 `channels`.

    White is 1 in float images, and 65535 in 16-bit and 32-bit integer images. Transparent pixels
    are composited onto the color `background`; without it the alpha channel is discarded.
    """
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):
        values, white = np.asarray(image), 1 if image.mode == "F" else 65535
        if not 0 <= values.min() <= values.max() <= white:
            raise ValueError(
                f"its {values.dtype} pixels range from {values.min():g} to {values.max():g}, "
                f"but must be within 0 to {white}"
            )
        image = Image.fromarray((values / (white / 255)).round().astype(np.uint8))
    if background and image.has_transparency_data:
        canvas = Image.new("RGBA", image.size, background)
        image = Image.alpha_composite(canvas, image.convert("RGBA"))
    return image.convert("L" if channels == 1 else "RGB")


def prepare_image(
    image: Image.Image,
    resize: int | list[int] | None,
    crop: list[int] | None,
    how: str,
    mean: list[float],
    std: list[float],
    fit: str | None = None,
    max_size: int | None = None,
    size_multiple: int = 1,
    crop_rounding: str = "nearest",
    fill: list[int] | None = None,
    background: str | None = None,
    reverse_channels: bool = False,
) -> np.ndarray:
    """Resize, crop and normalize `image` to a float32 array of shape (channels, height, width).

    Args:
        resize: The length of the shorter side, or [height, width].
        crop: The [height, width] of a center crop. A smaller image is padded with `fill`.
        how: The name of the Pillow resampling filter.
        mean, std: For each RGB or grayscale channel, of pixels scaled to the range 0 to 1.
        fit: Keep the aspect ratio, and "cover" or "contain" the [height, width] of `resize`.
        max_size: The limit of the longer side, if `resize` is the shorter side.
        size_multiple: Round the resized sides up to a multiple of this.
        crop_rounding: How a crop offset of half a pixel is rounded.
        background: The color behind transparent pixels.
        reverse_channels: Return the channels in BGR order.
    """
    image = decode_image(image, len(mean), background)
    size = [image.height, image.width]
    if isinstance(resize, int) and max_size and max(size) * resize > max_size * min(size):
        shorter = max_size * min(size) / max(size)
        if round(shorter) != min(size):
            size = [
                round(shorter) if x == min(size) else int(shorter * x / min(size)) for x in size
            ]
    elif isinstance(resize, int):
        size = [side * resize // min(size) for side in size]
    elif resize and fit:
        ratio = (min if fit == "cover" else max)(size[0] / resize[0], size[1] / resize[1])
        size = [round(side / ratio) for side in size]
    elif resize:
        size = resize
    height, width = (math.ceil(side / size_multiple) * size_multiple for side in size)
    image = image.resize((width, height), Image.Resampling[how.upper()])
    if crop:
        top, left = (
            round(margin / 2)
            if crop_rounding == "nearest" and margin > 0
            else (margin // 2 if crop_rounding == "floor" else int(margin / 2))
            for margin in (height - crop[0], width - crop[1])
        )
        canvas = Image.new(image.mode, (crop[1], crop[0]), tuple(fill) if fill else 0)
        canvas.paste(image, (-left, -top))
        image = canvas
    pixels = np.atleast_3d(np.asarray(image, np.float32)) / 255
    pixels = (pixels - np.array(mean, np.float32)) / np.array(std, np.float32)
    return pixels.transpose(2, 0, 1)[:: -1 if reverse_channels else 1].copy()

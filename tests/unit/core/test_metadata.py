import numpy as np
from PIL import Image

from compressor.core.metadata import ModelMetadata
from compressor.data.pixels import prepare_image


def test_recipe_with_only_required_keys_is_read():
    """Release 79076be wrote these keys, and rounded the crop offset 1.5 to 2."""
    recipe = '{"resize": null, "crop": [1, 1], "how": "bilinear", "mean": [0.0], "std": [0.5]}'
    metadata = ModelMetadata.from_onnx_metadata({"gatecut.image": recipe, "other": "not JSON"})
    image = Image.fromarray(np.array([[0, 0, 255, 0]], np.uint8))
    assert prepare_image(image, **metadata.image).tolist() == [[[2.0]]]

import pytest
import timm
import torch

from compressor.core.metadata import ModelMetadata
from compressor.data.labels import map_class_indices
from compressor.data.pixels import prepare_image
from compressor.frontends.timm_models import describe_timm_model, store_timm_recipe
from tests.support.library_models import create_noise_image


@pytest.mark.parametrize("crop_mode", ["center", "squash", "border"])
@pytest.mark.parametrize(
    ("size", "crop_pct"), [((64, 64), 0.875), ((48, 80), 0.9), ((64, 64), 1.15)]
)
def test_recipe_equals_timm_transform(crop_mode, size, crop_pct):
    options = {"input_size": (3, *size), "crop_pct": crop_pct, "crop_mode": crop_mode}
    config, metadata = timm.data.resolve_data_config(options), ModelMetadata()
    store_timm_recipe(metadata, "test", config)
    for image in (create_noise_image(101, 150), create_noise_image(77, 31)):
        actual = torch.from_numpy(prepare_image(image, **metadata.image))
        torch.testing.assert_close(actual, timm.data.create_transform(**config)(image))


@pytest.mark.parametrize(
    "name", ["resnet18", "deit_tiny_distilled_patch16_224", "repvit_m0_9", "levit_128s"]
)
def test_imagenet_classes_match_by_wordnet_id_or_name(name):
    metadata = describe_timm_model(timm.create_model(name))
    assert map_class_indices(["n01440764", "n03888257"], metadata) == [0, 701]
    assert map_class_indices(["Golf_Ball", "tench"], metadata) == [574, 0]

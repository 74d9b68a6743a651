import numpy as np
import pytest
import transformers
from transformers.models.auto.image_processing_auto import IMAGE_PROCESSOR_MAPPING_NAMES
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES

from compressor import InputError
from compressor.data.pixels import prepare_image
from compressor.frontends.loader import load_model
from tests.support.library_models import create_noise_image, save_resnet

CLASSIFICATION_PROCESSORS = sorted(
    {
        IMAGE_PROCESSOR_MAPPING_NAMES[model_type].get("torchvision")
        for model_type in MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES
        if model_type in IMAGE_PROCESSOR_MAPPING_NAMES
    }
    - {None}  # the timm wrapper, which has its own test
)
REFUSED_PROCESSORS = {
    "DonutImageProcessor": {"size": {"height": 64, "width": 48}},
    "ImageGPTImageProcessor": {},
    "PerceiverImageProcessor": {},
    "PPLCNetImageProcessor": {},
    "Siglip2ImageProcessor": {},
}


def assert_recipe_matches(processor, tolerance=2.5):
    """`tolerance` is in 8-bit levels."""
    save_resnet("model", processor)
    recipe = load_model("hf:model").metadata.image
    for image in (create_noise_image(211, 317), create_noise_image(640, 427)):
        expected = processor(image, return_tensors="pt")["pixel_values"][0].numpy()
        absolute_tolerance = tolerance / 255 / min(recipe["std"])
        np.testing.assert_allclose(prepare_image(image, **recipe), expected, 0, absolute_tolerance)


@pytest.mark.parametrize("name", CLASSIFICATION_PROCESSORS)
def test_recipe_matches_or_class_is_refused(name):
    processor = getattr(transformers, name)(**REFUSED_PROCESSORS.get(name, {}))
    if name in REFUSED_PROCESSORS:
        with pytest.raises(InputError, match=f"{name} is not supported"):
            assert_recipe_matches(processor)
    else:
        assert_recipe_matches(processor)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("ViTImageProcessor", {"do_rescale": False}),
        ("ViTImageProcessor", {"do_resize": False, "do_normalize": False}),
        ("ConvNextImageProcessor", {"size": {"shortest_edge": 96}}),
        ("EfficientNetImageProcessor", {"rescale_offset": True, "rescale_factor": 1 / 127.5}),
        ("EfficientNetImageProcessorPil", {"resample": 0, "size": {"height": 240, "width": 240}}),
        ("ViTImageProcessor", {"resample": 1}),
        ("DetrImageProcessor", {"size": {"shortest_edge": 80, "longest_edge": 110}}),
    ],
)
def test_recipe_follows_processor_options(name, options):
    assert_recipe_matches(getattr(transformers, name)(**options))


def test_timm_wrapper_uses_timm_transform():
    config = transformers.TimmWrapperConfig(architecture="test_resnet", num_labels=2)
    config.pretrained_cfg = {"input_size": [3, 48, 48], "crop_pct": 0.8}
    transformers.TimmWrapperForImageClassification(config).save_pretrained("model")
    recipe = load_model("hf:model").metadata.image
    assert (recipe["resize"], recipe["crop"]) == (60, [48, 48])

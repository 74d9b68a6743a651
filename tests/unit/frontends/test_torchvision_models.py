import pytest
import torch
import torchvision
from torch import nn

from compressor.data.pixels import prepare_image
from compressor.frontends.loader import load_model
from tests.support.library_models import create_noise_image


def test_googlenet_checkpoint_gets_input_transform():
    original = torchvision.models.googlenet(transform_input=True, init_weights=False)
    original.fc = nn.Linear(1024, 5)  # the auxiliary heads keep 1000 classes
    torch.save(original.state_dict(), "weights.pt")
    model, images = (
        load_model("torchvision:googlenet", "weights.pt").module,
        torch.randn(1, 3, 64, 64),
    )
    assert torch.equal(model.eval()(images), original.eval()(images))


def test_segmentation_checkpoint_keeps_auxiliary_head():
    name = "deeplabv3_mobilenet_v3_large"
    original = torchvision.models.get_model(name, weights_backbone=None, aux_loss=True)
    original.classifier[4] = nn.Conv2d(256, 2, 1)
    torch.save(original.state_dict(), "weights.pt")
    model = load_model(f"torchvision:{name}", "weights.pt").module
    torch.testing.assert_close(model.state_dict(), original.state_dict())


@pytest.mark.parametrize("version", ["IMAGENET1K_V1", "IMAGENET1K_V2"])
def test_recipe_equals_transform_of_named_weights(version):
    torch.save(torchvision.models.mobilenet_v2(num_classes=7).state_dict(), "weights.pt")
    recipe = load_model(f"torchvision:mobilenet_v2.{version}", "weights.pt").metadata.image
    image = create_noise_image(300, 451)
    expected = torchvision.models.MobileNet_V2_Weights[version].transforms()(image)
    torch.testing.assert_close(torch.from_numpy(prepare_image(image, **recipe)), expected)

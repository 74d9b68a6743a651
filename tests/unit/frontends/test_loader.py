from pathlib import Path

import pytest
import timm
import torch

from compressor import InputError
from compressor.core.settings import Settings
from compressor.frontends.loader import load_model_with_example


def test_image_options_apply_without_data():
    torch.save(timm.create_model("test_resnet").state_dict(), "weights.pt")
    settings = Settings.from_options({"image_size": 48, "mean": (0.25,)})
    _, metadata, example = load_model_with_example(
        "timm:test_resnet", "weights.pt", None, None, settings
    )
    assert example["x"].shape == (2, 3, 48, 48)
    assert (metadata.image["mean"], metadata.image_processor) == ([0.25] * 3, None)


def test_image_options_are_refused_for_other_models():
    Path("linear.py").write_text("import torch\ndef build(): return torch.nn.Linear(4, 3)")
    settings = Settings.from_options({"image_size": 48})
    with pytest.raises(InputError, match="takes images"):
        load_model_with_example("linear.py:build", None, None, "1,4", settings)

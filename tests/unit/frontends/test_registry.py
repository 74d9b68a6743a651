"""The contract of every registered frontend."""

import json
from dataclasses import asdict
from pathlib import Path

import pytest
import timm
import torch
import torchvision
from torch import nn

from compressor import InputError
from compressor.core.metadata import ModelMetadata
from compressor.frontends.base import LoadedModel
from compressor.frontends.exported_program import save_program
from compressor.frontends.loader import load_model
from compressor.frontends.registry import FRONTENDS, select_frontend
from exporters.capture import capture_model
from exporters.signature import extract_output_tensors
from tests.support.library_models import save_bert


def create_module_case():
    model = nn.Linear(4, 3)
    return model, None, model, torch.randn(2, 4)


def create_factory_case():
    Path("factory.py").write_text("import torch\ndef build(): return torch.nn.Linear(4, 3)")
    model = nn.Linear(4, 3)
    return "factory.py:build", model.state_dict(), model, torch.randn(2, 4)


def create_timm_case():
    model = timm.create_model("test_resnet", num_classes=7)
    return "timm:test_resnet", model.state_dict(), model, torch.randn(2, 3, 32, 32)


def create_torchvision_case():
    model = torchvision.models.squeezenet1_1(num_classes=7)
    return "torchvision:squeezenet1_1", model.state_dict(), model, torch.randn(2, 3, 32, 32)


def create_huggingface_case():
    model = save_bert("bert", "BertForSequenceClassification")
    return "hf:bert", None, model, torch.tensor([[2, 5, 3]])


def create_program_case():
    model, example = nn.Linear(4, 3), torch.randn(2, 4)
    save_program(capture_model(model, {"input": example}), ModelMetadata(), Path("model.pt2"))
    return "model.pt2", None, model, example


CASES = {
    "ModuleFrontend": create_module_case,
    "FactoryFrontend": create_factory_case,
    "TimmFrontend": create_timm_case,
    "TorchvisionFrontend": create_torchvision_case,
    "HuggingFaceFrontend": create_huggingface_case,
    "ExportedProgramFrontend": create_program_case,
}
"""Each returns a source, its state dict or None, the original model, and an input."""


@pytest.mark.parametrize("frontend", FRONTENDS, ids=lambda frontend: type(frontend).__name__)
def test_frontend_contract(frontend):
    source, state, original, example = CASES[type(frontend).__name__]()
    assert select_frontend(source) is frontend
    assert not frontend.accepts_source(42) and not frontend.accepts_source("weights.pth")
    torch.save(state, "weights.pt")
    module, metadata = load_model(source, state and "weights.pt")
    actual, expected = (extract_output_tensors(m.eval()(example)) for m in (module, original))
    torch.testing.assert_close(actual, expected)
    assert ModelMetadata(**json.loads(json.dumps(asdict(metadata)))) == metadata
    assert str(Path.cwd()) not in str(metadata.to_onnx_metadata())
    torch.save({"unrelated.weight": torch.zeros(1)}, "unrelated.pt")
    with pytest.raises(InputError, match="weights|does not fit"):
        load_model(source, "unrelated.pt")


def test_registered_frontend_is_used(monkeypatch):
    class LinearFrontend:
        def accepts_source(self, source):
            return source.startswith("linear:")

        def load_model(self, source, checkpoint):
            return LoadedModel(nn.Linear(int(source[7:]), 2), ModelMetadata())

    monkeypatch.setattr("compressor.frontends.registry.FRONTENDS", [LinearFrontend(), *FRONTENDS])
    assert load_model("linear:5").module.in_features == 5

import pytest
import sentence_transformers
import torch
from sentence_transformers.sentence_transformer import modules

from compressor.core.metadata import ModelMetadata
from compressor.frontends.loader import load_model
from compressor.frontends.stored_runs import restore_stored_model
from tests.support.library_models import save_bert


@pytest.mark.parametrize(("mode", "normalizes"), [("mean", True), ("cls", False)])
def test_restored_encoder_equals_library_pipeline(mode, normalizes):
    save_bert("base")
    layers = [modules.Transformer("base"), modules.Pooling(32, pooling_mode=mode)]
    layers += [modules.Normalize()] * normalizes
    original = sentence_transformers.SentenceTransformer(modules=layers, device="cpu")
    original.save("model", create_model_card=False)
    pipeline, stored = load_model("hf:model").module, ModelMetadata(task="embedding")
    restored, metadata = restore_stored_model(pipeline, stored)
    inputs = torch.tensor([[2, 5, 3, 0]]), torch.tensor([[1, 1, 1, 0]])
    torch.testing.assert_close(restored(*inputs), pipeline(*inputs))
    assert metadata == stored

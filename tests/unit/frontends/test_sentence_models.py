import pytest
import sentence_transformers
import torch
from sentence_transformers.sentence_transformer import modules

from compressor.core.metadata import ModelMetadata
from compressor.data.tokenization import load_text_encoder
from compressor.frontends.loader import load_model
from tests.support.library_models import save_bert, save_tokenizer


def run_with_stored_recipe(*texts):
    module, metadata = load_model("hf:model")
    stored = ModelMetadata.from_onnx_metadata(metadata.to_onnx_metadata())
    inputs = load_text_encoder(stored, [[text] for text in texts])(*texts)
    (output,) = module(**{name: x[None] for name, x in inputs.items()}).values()
    return output[0], stored


@pytest.mark.parametrize(
    ("pooling", "prompt", "stored_prompt"),
    [
        ({"pooling_mode": "mean", "include_prompt": False}, "query ", ""),
        ({"pooling_mode": "cls"}, "query", "query"),  # merges with the first word
        ({"pooling_mode": "lasttoken"}, "", ""),
    ],
)
def test_encoder_equals_library(pooling, prompt, stored_prompt):
    save_bert("base", "BertForMaskedLM")
    save_tokenizer("base", do_lower_case=False)
    transformer = modules.Transformer("base", max_seq_length=8, do_lower_case=True)
    original = sentence_transformers.SentenceTransformer(
        modules=[transformer, modules.Pooling(32, **pooling), modules.Dense(32, 12)],
        prompts={"query": prompt},
        default_prompt_name="query",
        device="cpu",
    )
    original.save("model", create_model_card=False)
    text = "a GOOD [SEP] film film bad bad bad"
    actual, metadata = run_with_stored_recipe(text)
    torch.testing.assert_close(actual, original.encode(text, convert_to_tensor=True))
    assert metadata.prompt == stored_prompt


def test_cross_encoder_equals_library():
    save_bert("base", "BertForSequenceClassification", num_labels=1, initializer_range=0.5)
    original = sentence_transformers.CrossEncoder(
        "base", prompts={"query": "query "}, default_prompt_name="query", device="cpu"
    )
    original.save("model", create_model_card=False)
    actual, _ = run_with_stored_recipe("good film", "bad")
    assert actual.item() == pytest.approx(original.predict(("good film", "bad")), abs=1e-6)

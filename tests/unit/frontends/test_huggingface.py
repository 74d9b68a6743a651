import pytest
import torch
import transformers

from compressor.core.metadata import ModelMetadata
from compressor.data.tokenization import load_text_encoder
from compressor.frontends.loader import load_model
from tests.support.library_models import BERT_SIZES, WORDS, save_bert, save_tokenizer


def encode_with_stored_recipe(metadata, text):
    stored = ModelMetadata.from_onnx_metadata(metadata.to_onnx_metadata())
    return load_text_encoder(stored, [[text]])(text)["input_ids"]


@pytest.mark.parametrize("side", ["left", "right"])
def test_recipe_truncates_like_tokenizer(side):
    save_bert("model", max_position_embeddings=1024)
    save_tokenizer("model", model_max_length=700, truncation_side=side)
    text = "good " + "film " * 800 + "bad"
    expected = transformers.AutoTokenizer.from_pretrained("model")(text, truncation=True).input_ids
    assert encode_with_stored_recipe(load_model("hf:model").metadata, text).tolist() == expected


def test_max_length_accounts_for_position_offset():
    config = transformers.RobertaConfig(
        vocab_size=len(WORDS), max_position_embeddings=34, **BERT_SIZES
    )
    transformers.RobertaModel(config).save_pretrained("model")
    save_tokenizer("model")
    assert len(encode_with_stored_recipe(load_model("hf:model").metadata, "film " * 50)) == 32


def test_classifier_without_pad_token_scores_last_unmasked_token():
    config = transformers.GPT2Config(vocab_size=10, n_embd=16, n_layer=1, n_head=2)
    original = transformers.GPT2ForSequenceClassification(config).eval()
    ids, mask = torch.tensor([[4, 5, 0], [6, 7, 9]]), torch.tensor([[1, 1, 1], [1, 1, 0]])
    actual = load_model(original).module(input_ids=ids, attention_mask=mask).logits
    expected = torch.cat([original(ids[:1]).logits, original(ids[1:, :2]).logits])
    torch.testing.assert_close(actual, expected)
    assert original.config.pad_token_id is None

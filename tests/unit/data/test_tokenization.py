import shutil

import pytest

from compressor import InputError
from compressor.data.tokenization import TransformersTokenizer, load_text_encoder
from compressor.frontends.loader import load_model
from tests.support.library_models import save_bert, save_tokenizer


@pytest.fixture
def metadata(tmp_path):
    save_bert(tmp_path / "model")
    return load_model(f"hf:{tmp_path / 'model'}").metadata


def test_library_tokenizer_encodes_pairs(metadata):
    encode = load_text_encoder(metadata, [["good"], [""]])
    assert isinstance(encode.tokenize, TransformersTokenizer)
    assert encode("good", "")["token_type_ids"].tolist() == [0, 0, 0, 1]


def test_changed_tokenizer_is_refused(metadata, tmp_path):
    save_tokenizer(tmp_path / "model", do_lower_case=False)
    with pytest.raises(InputError, match="differs from BertTokenizer .* on 'GOOD'"):
        load_text_encoder(metadata, [["bad", "GOOD"]])


def test_recipe_replaces_deleted_model_directory(metadata, tmp_path):
    shutil.rmtree(tmp_path / "model")
    assert load_text_encoder(metadata, [["good"]])("good")["input_ids"].tolist() == [2, 5, 3]

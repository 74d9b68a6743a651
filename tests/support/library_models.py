"""Tiny models and images, saved as their libraries save them."""

from pathlib import Path

import numpy as np
import transformers
from PIL import Image

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad", "film", "query", "a"]
BERT_SIZES = {
    "hidden_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "intermediate_size": 64,
}


def save_tokenizer(directory, **options):
    vocabulary = {word: index for index, word in enumerate(WORDS)}
    transformers.BertTokenizer(vocabulary, **options).save_pretrained(directory)


def save_bert(directory, architecture="BertModel", **options):
    config = transformers.BertConfig(vocab_size=len(WORDS), **BERT_SIZES, **options)
    model = getattr(transformers, architecture)(config).eval()
    model.save_pretrained(directory)
    save_tokenizer(directory)
    return model


def save_resnet(directory, processor):
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1])
    transformers.ResNetForImageClassification(config).save_pretrained(directory)
    processor.save_pretrained(directory)


def create_noise_image(height, width):
    pixels = np.random.default_rng(0).integers(40, 216, (height, width, 3), dtype=np.uint8)
    return Image.fromarray(pixels)


def save_image(path, image=None, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    (image or create_noise_image(12, 16)).save(path, **options)

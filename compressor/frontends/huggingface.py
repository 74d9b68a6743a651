"""transformers models from the hub or a directory, with their tokenizer or image processor."""

from typing import Any

import torch
from torch import nn

from compressor.core.metadata import ModelMetadata, TokenizerSpec
from compressor.core.optional_dependencies import import_optional_dependency
from compressor.core.sources import make_absolute
from compressor.data.tokenization import (
    ENCODING_FIELDS,
    TransformersTokenizer,
    store_tokenizer_recipe,
)
from compressor.frontends.base import LoadedModel
from compressor.frontends.huggingface_config import adapt_transformers_model
from compressor.frontends.huggingface_images import store_processor_recipe
from compressor.frontends.sentence_models import find_sentence_model_class, load_sentence_pipeline
from compressor.frontends.weights import Checkpoint
from exporters.errors import InputError
from exporters.signature import ForwardSignature

UNLIMITED_LENGTH = 10**20
"""transformers sets `model_max_length` above this for a tokenizer without a limit."""


class HuggingFaceFrontend:
    """`hf:ID` or `hf:DIRECTORY`."""

    def accepts_source(self, source: object) -> bool:
        return isinstance(source, str) and source.startswith("hf:")

    def load_model(self, source: str, checkpoint: Checkpoint | None) -> LoadedModel:
        name = make_absolute(source.removeprefix("hf:"))
        transformers = import_optional_dependency("transformers")
        transformers.logging.disable_progress_bar()
        if class_name := find_sentence_model_class(name):
            return load_sentence_pipeline(class_name, name, checkpoint)
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        config.use_cache = False
        architecture = (config.architectures or ["AutoModel"])[0]
        if not hasattr(transformers, architecture):
            raise InputError(f"transformers has no {architecture}; build it in a file.py:factory")
        model = getattr(transformers, architecture).from_pretrained(
            name, config=config, dtype=torch.float32
        )
        if checkpoint:
            checkpoint.load_into(model)
        loaded = adapt_transformers_model(model)
        if model.main_input_name == "pixel_values" or "ImageClassification" in architecture:
            store_processor_recipe(loaded.metadata, name, getattr(config, "num_channels", 3))
        elif model.main_input_name == "input_ids":
            _store_tokenizer(loaded.metadata, name, model)
        return loaded


def _store_tokenizer(metadata: ModelMetadata, name: str, model: Any) -> None:
    """A model that was saved without its tokenizer gets no recipe, and takes token ids."""
    auto_tokenizer = import_optional_dependency("transformers").AutoTokenizer
    try:
        tokenizer = auto_tokenizer.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError):
        return
    if len(tokenizer) <= len(tokenizer.all_special_tokens):
        return
    limit = min(tokenizer.model_max_length, _count_positions(model))
    max_length = int(limit) if limit < UNLIMITED_LENGTH else None
    metadata.library_tokenizer = TokenizerSpec(
        loader="AutoTokenizer", source=name, max_length=max_length
    )
    accepted_names = set(ForwardSignature.from_module(model).names) & set(
        tokenizer.model_input_names
    )
    metadata.token_inputs = [name for name in ENCODING_FIELDS if name in accepted_names]
    if hasattr(tokenizer, "backend_tokenizer"):
        store_tokenizer_recipe(metadata, TransformersTokenizer(tokenizer, max_length))


def _count_positions(model: Any) -> int:
    """Return the longest sequence that `model` accepts."""
    count = getattr(model.config.get_text_config(), "max_position_embeddings", None) or 0
    for layer in model.modules():
        is_table = isinstance(layer, nn.Embedding) and layer.num_embeddings == count
        if is_table and layer.padding_idx is not None and layer is not model.get_input_embeddings():
            return count - layer.padding_idx - 1  # as in RoBERTa, positions start after that index
    return count if count > 0 else UNLIMITED_LENGTH

"""sentence-transformers models: sentence encoders and cross-encoders, run by their own modules."""

import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from compressor.core.metadata import ModelMetadata, TokenizerSpec
from compressor.core.optional_dependencies import import_optional_dependency
from compressor.data.tokenization import (
    ENCODING_FIELDS,
    PROBE_TEXTS,
    SentenceTokenizer,
    load_sentence_model,
    store_tokenizer_recipe,
)
from compressor.frontends.base import LoadedModel
from compressor.frontends.huggingface_config import get_class_names
from compressor.frontends.weights import Checkpoint
from exporters.errors import InputError
from exporters.parity import require_equal


class SentencePipeline(nn.Module):
    """The modules of a sentence-transformers model, called with tensors instead of a dict.

    Args:
        model: The library's model, whose first module wraps a transformers model.
        constants: The features other than tensors that its preprocessing returns.
    """

    def __init__(self, model: Any, constants: dict[str, Any]) -> None:
        super().__init__()
        # Registered under short names, which the report shows and --keep matches.
        self.encoder, self.heads = model[0].auto_model, nn.ModuleList(list(model)[1:])
        self.run_modules, self.constants = model.forward, constants

    def compute_features(self, **inputs: Tensor | None) -> dict[str, Tensor]:
        features = {name: tensor for name, tensor in inputs.items() if tensor is not None}
        return self.run_modules(features | self.constants)


class SentenceEncoder(SentencePipeline):
    """Returns what `SentenceTransformer.encode` does, of shape (batch, embedding size)."""

    def __init__(self, model: Any, constants: dict[str, Any]) -> None:
        super().__init__(model, constants)
        self.embedding_size = model.truncate_dim
        if model.tokenizer.padding_side == "right":
            for head in self.heads:
                if getattr(head, "pooling_mode", None) == "cls" and head.include_prompt:
                    head.register_forward_pre_hook(_select_first_token)

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> dict[str, Tensor]:
        features = self.compute_features(input_ids=input_ids, attention_mask=attention_mask)
        embeddings, size = features["sentence_embedding"], self.embedding_size
        return {"sentence_embedding": embeddings[:, :size] if size else embeddings}


class CrossEncoder(SentencePipeline):
    """Returns what `CrossEncoder.predict` does, of shape (batch, label count)."""

    def __init__(self, model: Any, constants: dict[str, Any]) -> None:
        super().__init__(model, constants)
        self.activation = model.activation_fn or nn.Identity()

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor, token_type_ids: Tensor | None = None
    ) -> dict[str, Tensor]:
        features = self.compute_features(
            input_ids=input_ids, attention_mask=attention_mask, token_type_ids=token_type_ids
        )
        return {"scores": self.activation(features["scores"])}


def find_sentence_model_class(source: str) -> str | None:
    """Return the name of the sentence-transformers class that saved `source`, if one did."""
    if _read_json(source, "modules.json") is None:
        return None
    config = _read_json(source, "config_sentence_transformers.json") or {}
    class_name = config.get("model_type", "SentenceTransformer")
    if class_name not in ("SentenceTransformer", "CrossEncoder"):
        raise InputError(f"{source} is a {class_name}; wrap it in a file.py:factory")
    return class_name


def load_sentence_pipeline(
    class_name: str, source: str, checkpoint: Checkpoint | None
) -> LoadedModel:
    """Load `source`, and verify the result and its tokenizer recipe against the library."""
    model = load_sentence_model(class_name, source).eval()
    if not hasattr(model[0], "auto_model"):
        raise InputError(
            f"{source} starts with a {type(model[0]).__name__} module, not a Transformer; "
            "wrap it in a file.py:factory"
        )
    if checkpoint:
        checkpoint.load_into(model[0].auto_model)
    tokenizer, is_encoder = SentenceTokenizer(model), class_name == "SentenceTransformer"
    probe = PROBE_TEXTS[1] if is_encoder else PROBE_TEXTS[:2]
    features = model.preprocess([probe], prompt=tokenizer.prompt)
    constants = {name: x for name, x in features.items() if not isinstance(x, Tensor)}
    module = (SentenceEncoder if is_encoder else CrossEncoder)(model, constants)
    input_names = list(ENCODING_FIELDS)[: 2 if is_encoder else 3]
    metadata = ModelMetadata(
        task="embedding" if is_encoder else None,
        labels=[] if is_encoder else get_class_names(module.encoder),
        token_inputs=[name for name in input_names if name in features],
        library_tokenizer=TokenizerSpec(loader=class_name, source=source, max_length=None),
    )
    store_tokenizer_recipe(metadata, tokenizer)
    run_library = model.encode if is_encoder else model.predict
    with torch.no_grad():
        (actual,) = module(**{name: features[name] for name in metadata.token_inputs}).values()
    expected = torch.from_numpy(run_library([probe], show_progress_bar=False))
    require_equal(expected.flatten(), actual.flatten(), f"{class_name} = loaded model")
    return LoadedModel(module, metadata)


def _select_first_token(_: nn.Module, args: tuple[dict[str, Tensor]]) -> None:
    """Pool by a constant index instead of a gather, so the last layer can skip other tokens."""
    args[0].setdefault("cls_token_embeddings", args[0]["token_embeddings"][:, 0])


def _read_json(source: str, filename: str) -> Any:
    cached_file = import_optional_dependency("transformers.utils").cached_file
    path = cached_file(source, filename, _raise_exceptions_for_missing_entries=False)
    return json.loads(Path(path).read_bytes()) if path else None

"""Interpret the configuration of a loaded transformers model."""

import copy
import itertools
from typing import Any

from torch import Tensor, nn

from compressor.core.metadata import ModelMetadata
from compressor.frontends.base import LoadedModel

MASKED_TOKEN_ID = -1


def adapt_transformers_model(model: Any) -> LoadedModel:
    """Read the class names and task of `model`, and make it accept batches. It is not modified."""
    config = model.config
    metadata = ModelMetadata(labels=get_class_names(model))
    if config.problem_type == "regression":
        metadata.task = "regression"
    elif model.can_generate() and not config.is_encoder_decoder:
        metadata.task = "language-model"
    is_classifier = any("ForSequenceClassification" in x.__name__ for x in type(model).__mro__)
    if is_classifier and getattr(config.get_text_config(), "pad_token_id", None) is None:
        model = _pad_by_attention_mask(model)
    return LoadedModel(model, metadata)


def get_class_names(model: Any) -> list[str]:
    """Return the names in `id2label`, unless they are defaults or belong to a removed head."""
    labels = [model.config.id2label[index] for index in range(model.config.num_labels)]
    widths = [layer.out_features for layer in model.modules() if isinstance(layer, nn.Linear)]
    return labels if labels[:1] != ["LABEL_0"] and len(labels) in widths else []


def _pad_by_attention_mask(model: Any) -> nn.Module:
    """Return a copy of a classifier without a pad token that runs on batches, sharing its weights.

    Decoder classifiers score the last token that is not `pad_token_id`. The copy marks masked
    positions with an id outside the vocabulary, so no real token is taken for padding.
    """
    tensors = itertools.chain(model.parameters(), model.buffers())
    model = copy.deepcopy(model, {id(tensor): tensor for tensor in tensors})
    model.config.get_text_config().pad_token_id = MASKED_TOKEN_ID
    model.register_forward_pre_hook(_mark_masked_tokens, with_kwargs=True)
    model.get_input_embeddings().register_forward_pre_hook(_clamp_token_ids)
    return model


def _mark_masked_tokens(_: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
    ids, mask = kwargs.get("input_ids"), kwargs.get("attention_mask")
    if ids is None or mask is None:
        return None
    return args, kwargs | {"input_ids": ids.masked_fill(mask == 0, MASKED_TOKEN_ID)}


def _clamp_token_ids(_: nn.Module, args: tuple[Tensor]) -> Tensor:
    return args[0].clamp(min=0)

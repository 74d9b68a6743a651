"""Rebuild a model as release 79076be loaded it, so that its interrupted runs can be resumed.

Their checkpoints hold a digest of the captured graph and of the preprocessed data.
"""

import copy

import torch.nn.functional as F
from torch import Tensor, nn

from compressor.core.metadata import ModelMetadata
from compressor.frontends.base import LoadedModel
from compressor.frontends.sentence_models import SentenceEncoder


class PooledEncoder(nn.Module):
    """First-token or mean pooling with optional normalization, in that release's operators."""

    def __init__(self, pipeline: SentenceEncoder) -> None:
        super().__init__()
        pooling, *normalization = pipeline.heads
        self.encoder = pipeline.encoder
        self.pools_first_token = pooling.pooling_mode == "cls"
        self.normalizes = bool(normalization)

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> dict[str, Tensor]:
        tokens = self.encoder(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state
        mask = attention_mask[..., None].to(tokens.dtype)
        pooled = tokens[:, 0] if self.pools_first_token else (tokens * mask).sum(1) / mask.sum(1)
        return {"sentence_embedding": F.normalize(pooled, dim=1) if self.normalizes else pooled}


def restore_stored_model(model: nn.Module, stored_metadata: ModelMetadata) -> LoadedModel:
    """Return `model` with the pooling, preprocessing and class order of the stored run."""
    module = PooledEncoder(model) if isinstance(model, SentenceEncoder) else model
    return LoadedModel(module, copy.deepcopy(stored_metadata))

"""Causal language modeling: each position predicts the next token."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from compressor.data.labels import IGNORE_INDEX
from compressor.tasks.categorical import CategoricalTask
from compressor.tasks.categorical_metrics import TopOneAccuracy
from compressor.tasks.task import TaskSample
from exporters.signature import Inputs


class LanguageModel(CategoricalTask):
    """Labels are absent, a copy of the input tokens, or those tokens already shifted by one."""

    checks_absent_classes = False  # no corpus covers the whole vocabulary
    has_chance_level = False  # the labels derive from the input, so they cannot be mismatched
    labeled_metric = TopOneAccuracy("next-token accuracy")

    @classmethod
    def matches_sample(cls, sample: TaskSample) -> bool:
        labels, tokens = sample.labels, next(iter(sample.inputs.values()), None)
        if labels is None or tokens is None or labels.shape != tokens.shape or tokens.ndim != 2:
            return False
        return _copies_tokens(labels, tokens) or _copies_tokens(labels[:, :-1], tokens[:, 1:])

    def prepare_labels(self, inputs: Inputs, labels: Any) -> Any:
        """Return the next token at each position, [batch, length]."""
        tokens = next(iter(inputs.values()))
        if labels is None:
            mask = inputs.get("attention_mask", torch.ones_like(tokens))
            labels = tokens.long().masked_fill(mask == 0, IGNORE_INDEX)
        elif not _copies_tokens(labels, tokens):
            return labels
        return F.pad(labels[:, 1:], (0, 1), value=IGNORE_INDEX)


def _copies_tokens(labels: Tensor, tokens: Tensor) -> bool:
    """Return whether `labels` equal `tokens` wherever they are not ignored."""
    if tokens.is_floating_point() or tokens.ndim != 2 or tokens.shape != labels.shape:
        return False
    return bool((tokens > 1).any() and ((labels == tokens) | (labels < 0)).all())

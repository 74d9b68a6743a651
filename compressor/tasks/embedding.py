"""Embeddings, which must stay close to the dense model's."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from compressor.tasks.task import Task, TaskSample
from exporters.accuracy import FULL_SCALE, MeanMetric, Metric
from exporters.signature import Inputs

MIN_EMBEDDING_WIDTH = 32


class CosineSimilarity(MeanMetric):
    name = "cosine"
    value_range = (-FULL_SCALE, FULL_SCALE)

    def score_examples(self, predicted: Tensor, expected: Tensor) -> Tensor:
        cosines = F.cosine_similarity(predicted.flatten(1), expected.flatten(1))
        return FULL_SCALE * cosines.clamp(-1, 1)


class Embedding(Task):
    """The dense model's output is the only target; labels in the data are not used."""

    allows_flipping = True

    @classmethod
    def matches_sample(cls, sample: TaskSample) -> bool:
        output = sample.output
        if sample.labels is not None or sample.output_name == "logits" or output.ndim != 2:
            return False
        if output.shape[1] in (1, sample.class_name_count):
            return False
        has_unit_norm = bool((output.norm(dim=1) - 1).abs().max() < 1e-3)
        is_wide = output.shape[1] >= MIN_EMBEDDING_WIDTH and not sample.is_probability
        return has_unit_norm or is_wide

    def prepare_labels(self, inputs: Inputs, labels: Any) -> None:
        return None

    def select_metric(self, is_labeled: bool) -> Metric:
        return CosineSimilarity()

"""Map the class names in the data to the indices of the model's outputs."""

import re
from collections import defaultdict
from collections.abc import Sequence
from difflib import get_close_matches

import numpy as np
import torch
from torch import Tensor

from compressor.core.metadata import ModelMetadata
from compressor.core.optional_dependencies import import_optional_dependency
from compressor.data.names import normalize_name
from compressor.data.table import format_names, quote_value
from exporters.errors import InputError

WORDNET_ID = re.compile(r"n\d{8}")
CLASS_INDEX = re.compile(r"[-+]?[0-9]{1,18}([.,]0*)?")
IMAGENET_CLASS_COUNT = 1000

IGNORE_INDEX = -100
"""The label of a position that no loss or metric includes."""


class ClassNameError(InputError):
    """`class_name` matches none of the model's classes, or several."""

    def __init__(self, message: str, class_name: str = "") -> None:
        super().__init__(message)
        self.class_name = class_name


def encode_class_labels(spellings: list[str], codes: np.ndarray, metadata: ModelMetadata) -> Tensor:
    """Return the class index of each row, where the label of row `i` is `spellings[codes[i]]`.

    If the model names no classes, they are ordered by code point, as `sorted`, scikit-learn and
    pandas order them. Spellings that normalize equally are then one class, named by the most
    frequent spelling.
    """
    names = spellings
    if not metadata.labels:
        counts = np.bincount(codes, minlength=len(spellings))
        by_frequency = [spelling for _, spelling in sorted(zip(counts, spellings, strict=True))]
        canonical = {normalize_name(spelling): spelling for spelling in by_frequency}
        names = [canonical[normalize_name(spelling)] for spelling in spellings]
    classes = sorted(set(names))
    indices = dict(zip(classes, map_class_indices(classes, metadata), strict=True))
    return torch.from_numpy(np.array([indices[name] for name in names], np.int64)[codes])


def map_class_indices(names: Sequence[str], metadata: ModelMetadata) -> list[int]:
    """Return the original model's output index for each of `names`.

    Names match the model's class names if it has any. Otherwise integers are indices, and any
    other names become `metadata.labels`, in the given order.
    """
    exact, normalized = _index_class_names(metadata, any(map(WORDNET_ID.fullmatch, names)))
    matches = [exact.get(name) or normalized.get(normalize_name(name), []) for name in names]
    if all(len(indices) == 1 for indices in matches):
        return [indices[0] for indices in matches]
    if all(map(CLASS_INDEX.fullmatch, names)):
        return [int(re.split("[.,]", name)[0]) for name in names]
    if not metadata.labels:
        metadata.labels = list(names)
        return list(range(len(names)))
    name, indices = min(
        (pair for pair in zip(names, matches, strict=True) if len(pair[1]) != 1),
        key=lambda pair: bool(CLASS_INDEX.fullmatch(pair[0])),
    )
    if indices:
        raise ClassNameError(
            f"the model has {len(indices)} classes named {quote_value(name)}; use their indices",
            name,
        )
    examples = get_close_matches(normalize_name(name), normalized, n=3) or metadata.labels[:5]
    raise ClassNameError(
        f"the model has no class {quote_value(name)}; it has, for example, "
        f"{format_names(examples)} (--class-name renames its classes)",
        name,
    )


def _index_class_names(
    metadata: ModelMetadata, includes_wordnet_ids: bool
) -> tuple[dict[str, list[int]], dict[str, list[int]]]:
    """Return the output indices by exact class name, and by normalized name or synonym."""
    exact, normalized, synonyms = defaultdict(list), defaultdict(list), defaultdict(list)
    indices = metadata.class_indices or range(len(metadata.labels))
    for index, label in zip(indices, metadata.labels, strict=False):
        exact[label].append(index)
        normalized[normalize_name(label)].append(index)
        for synonym in set(map(normalize_name, label.split(","))):
            synonyms[synonym].append(index)
    if includes_wordnet_ids:
        for index, wordnet_id in enumerate(_list_wordnet_ids(metadata)):
            normalized.setdefault(wordnet_id, [index])
    return exact, synonyms | normalized


def _list_wordnet_ids(metadata: ModelMetadata) -> list[str]:
    """Return the WordNet id of each of the original model's outputs, if it has an ImageNet head."""
    labels, class_count = metadata.labels, len(metadata.labels)
    if metadata.class_indices:
        class_count = metadata.class_count or IMAGENET_CLASS_COUNT
    elif class_count == IMAGENET_CLASS_COUNT and not labels[0].startswith("tench"):
        return []
    if not labels or class_count < IMAGENET_CLASS_COUNT:
        return []
    timm_data = import_optional_dependency("timm.data")
    subset = timm_data.infer_imagenet_subset({"num_classes": class_count})
    return timm_data.ImageNetInfo(subset).label_names() if subset else []

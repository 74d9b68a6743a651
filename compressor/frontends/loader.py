"""Load the model that the user names, with its metadata and an example input."""

import os
from pathlib import Path
from typing import Any

import torch
from torch import nn

from compressor.core.metadata import ModelMetadata
from compressor.core.settings import Settings
from compressor.data.image_processors import apply_image_options, get_input_shape
from compressor.data.reader import DataReader
from compressor.frontends.base import LoadedModel
from compressor.frontends.registry import select_frontend
from compressor.frontends.weights import read_checkpoint
from exporters.errors import InputError, wrap_input_errors
from exporters.signature import ForwardSignature, Inputs

EXAMPLE_BATCH_SIZE = 2
"""`torch.export` specializes a batch axis of size 1."""
EXAMPLE_TOKEN_COUNT = 8


def load_model(source: Any, weights: str | Path | None = None) -> LoadedModel:
    """Load `source`, a module or a MODEL argument, with the checkpoint file `weights`."""
    source = os.fspath(source) if isinstance(source, os.PathLike) else source
    frontend = select_frontend(source)
    checkpoint = read_checkpoint(weights) if weights else None
    name = source if isinstance(source, str) else type(source).__name__
    with wrap_input_errors(f"{name} cannot be loaded"):
        return frontend.load_model(source, checkpoint)


def load_model_with_example(
    spec: str, weights: str | None, data: str | None, shape: str | None, settings: Settings
) -> tuple[nn.Module, ModelMetadata, Inputs]:
    """Load a model and one batch: from `data`, of `shape`, or as its metadata describes."""
    if data and shape:
        raise InputError("give --data or --input-shape, not both")
    model, metadata = load_model(spec, weights)
    signature = ForwardSignature.from_module(model)
    if data:
        split = DataReader(signature, metadata, settings)(data)
        return model, metadata, next(split.iterate_batches(EXAMPLE_BATCH_SIZE))[0]
    metadata.task = settings.data.task or metadata.task
    with wrap_input_errors(f"--input-shape takes sizes like 1,3,224,224, not {shape}"):
        sizes = [int(size) for size in shape.split(",")][1:] if shape else None
        _apply_image_options(metadata, settings, sizes)
        return model, metadata, _create_example(signature, metadata, sizes)


def _apply_image_options(
    metadata: ModelMetadata, settings: Settings, sizes: list[int] | None
) -> None:
    options = settings.data
    if not (options.image_size or options.mean or options.std):
        return
    channels = sizes[0] if sizes and len(sizes) == 3 else metadata.channels
    if not metadata.image and channels not in (1, 3):
        raise InputError("--image-size, --mean and --std need a model that takes images")
    if sizes and options.image_size and sizes[1:] != [options.image_size] * 2:
        raise InputError(f"--image-size {options.image_size} contradicts --input-shape")
    apply_image_options(metadata, settings, channels or 3)


def _create_example(
    signature: ForwardSignature, metadata: ModelMetadata, sizes: list[int] | None
) -> Inputs:
    """`sizes` is the shape of one example, without the batch axis."""
    if metadata.token_inputs:
        (length,) = [EXAMPLE_TOKEN_COUNT] if sizes is None else sizes
        ones = torch.ones(EXAMPLE_BATCH_SIZE, length, dtype=torch.long)
        return {name: ones * (name != "token_type_ids") for name in metadata.token_inputs}
    if sizes is None and metadata.image:
        sizes = get_input_shape(metadata.image)
    if sizes is None:
        raise InputError("give --data or --input-shape, so that the model can be run")
    return signature.bind(torch.randn(EXAMPLE_BATCH_SIZE, *sizes))

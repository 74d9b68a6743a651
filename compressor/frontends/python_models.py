"""Models that the user's own code builds: a module, or `file.py:factory`."""

import torch
from torch import nn

from compressor.core.metadata import ModelMetadata
from compressor.core.sources import call_factory
from compressor.frontends.base import LoadedModel
from compressor.frontends.huggingface_config import adapt_transformers_model
from compressor.frontends.timm_models import describe_timm_model
from compressor.frontends.weights import Checkpoint
from exporters.errors import InputError


class ModuleFrontend:
    """An `nn.Module` passed to the Python API."""

    def accepts_source(self, source: object) -> bool:
        return isinstance(source, nn.Module)

    def load_model(self, source: nn.Module, checkpoint: Checkpoint | None) -> LoadedModel:
        if checkpoint:
            raise InputError("weights would modify the module; load them into it yourself")
        return describe_module(source)


class FactoryFrontend:
    """`file.py:factory` or `package.module:factory`."""

    def accepts_source(self, source: object) -> bool:
        return isinstance(source, str) and ":" in source

    def load_model(self, source: str, checkpoint: Checkpoint | None) -> LoadedModel:
        model = call_factory(source)
        if not isinstance(model, nn.Module):
            raise InputError(f"{source} returned a {type(model).__name__}, not an nn.Module")
        if checkpoint:
            checkpoint.load_into(model)
        return describe_module(model)


def describe_module(model: nn.Module) -> LoadedModel:
    """Attach the metadata that `model` itself carries, without modifying it."""
    libraries = {base.__module__.partition(".")[0] for base in type(model).__mro__}
    if "timm" in libraries and hasattr(model, "pretrained_cfg"):
        return LoadedModel(model, describe_timm_model(model))
    if "transformers" in libraries and hasattr(model, "can_generate"):
        return adapt_transformers_model(model)
    shape = next((weight.shape for weight in model.parameters() if weight.ndim > 1), torch.Size())
    is_image_filter = len(shape) == 4 and shape[1] in (1, 3)
    return LoadedModel(model, ModelMetadata(channels=shape[1] if is_image_filter else None))

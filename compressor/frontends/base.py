"""The interface that every model loader implements."""

from typing import NamedTuple, Protocol

from torch import nn

from compressor.core.metadata import ModelMetadata
from compressor.frontends.weights import Checkpoint


class LoadedModel(NamedTuple):
    module: nn.Module
    metadata: ModelMetadata


class Frontend[Source](Protocol):
    """Loads one kind of model. To add one, implement this and list it in `registry.FRONTENDS`."""

    def accepts_source(self, source: object) -> bool:
        """Return whether `source`, a string or an object, is of this kind. Reads no files."""

    def load_model(self, source: Source, checkpoint: Checkpoint | None) -> LoadedModel:
        """Build the model, with the weights of `checkpoint` if there is one.

        A preprocessing recipe in the metadata must have been verified against the model's library.
        """

"""torchvision models, with the builder arguments, transform and class names of their weights."""

import math
from functools import partial
from typing import Any

from torch import nn

from compressor.core.metadata import ImageProcessorSpec, ImageRecipe, ModelMetadata
from compressor.core.optional_dependencies import import_optional_dependency
from compressor.data.image_processors import create_probe_images, load_verified_processor
from compressor.frontends.base import LoadedModel
from compressor.frontends.weights import Checkpoint
from exporters.errors import InputError


class TorchvisionFrontend:
    """`torchvision:NAME`, or `torchvision:NAME.WEIGHTS` for other than the default weights."""

    def accepts_source(self, source: object) -> bool:
        return isinstance(source, str) and source.startswith("torchvision:")

    def load_model(self, source: str, checkpoint: Checkpoint | None) -> LoadedModel:
        models = import_optional_dependency("torchvision.models")
        name, _, weights_name = source.removeprefix("torchvision:").partition(".")
        available = models.get_model_weights(name).__members__
        weights = available.get(weights_name.upper() or "DEFAULT")
        if weights is None:
            raise InputError(f"{name} has the weights {', '.join(available)}, not {weights_name}")
        labels = list(weights.meta.get("categories", []))
        if checkpoint is None:
            model, class_count = models.get_model(name, weights=weights), len(labels)
        else:
            if image_size := _infer_image_size(checkpoint):
                options = [weights, *available.values()]
                weights = next((w for w in options if w.meta["min_size"][0] == image_size), weights)
            model, class_count = _build_from_checkpoint(name, weights, checkpoint)
        metadata = ModelMetadata(
            labels=labels if class_count == len(labels) else [], class_count=class_count
        )
        _store_recipe(metadata, weights)
        return LoadedModel(model, metadata)


def _build_from_checkpoint(name: str, weights: Any, checkpoint: Checkpoint) -> tuple[Any, int]:
    """Build `name` as torchvision does when it loads `weights`, and return it and its class count.

    torchvision's builders change some arguments when they load published weights. A state dict
    does not record those, so `checkpoint` is assumed to be fine-tuned from `weights`.
    """
    models = import_optional_dependency("torchvision.models")
    arguments: dict[str, Any] = {}
    match models.get_model_builder(name).__module__.split(".")[2]:
        case "googlenet" | "inception":
            arguments = {"transform_input": True, "init_weights": False, "aux_logits": False}
            checkpoint = checkpoint.drop_modules("aux1", "aux2", "AuxLogits")  # unused in eval mode
        case "vision_transformer":
            arguments = {"image_size": weights.meta["min_size"][0]}
        case "segmentation" | "detection":
            arguments = {"weights_backbone": None}
    build = partial(models.get_model, name, **arguments)
    class_count = checkpoint.infer_class_count(build)
    if not class_count:
        raise InputError(f"{checkpoint.filename} lacks the classifier weights of {name}")
    if (auxiliary_bias := checkpoint.find_tensor("aux_classifier.4.bias")) is None:
        model = build(num_classes=class_count)
    else:  # fine-tuning often resizes only the main head
        model = build(num_classes=class_count, aux_loss=True)
        input_channels = model.aux_classifier[4].in_channels
        model.aux_classifier[4] = nn.Conv2d(input_channels, len(auxiliary_bias), 1)
    checkpoint.load_into(model)
    return model, class_count


def _infer_image_size(checkpoint: Checkpoint) -> int | None:
    """Return the input size of a vision transformer, whose published weights differ in it."""
    positions = checkpoint.find_tensor("encoder.pos_embedding")
    projection = checkpoint.find_tensor("conv_proj.weight")
    if positions is None or projection is None:
        return None
    return math.isqrt(positions.shape[1] - 1) * projection.shape[-1]


def _store_recipe(metadata: ModelMetadata, weights: Any) -> None:
    presets = import_optional_dependency("torchvision.transforms._presets")
    transform = weights.transforms()
    if not isinstance(transform, presets.ImageClassification | presets.SemanticSegmentation):
        return
    metadata.image = ImageRecipe(
        resize=transform.resize_size[0],
        crop=getattr(transform, "crop_size", []) * 2 or None,
        how=transform.interpolation.value,
        mean=transform.mean,
        std=transform.std,
    )
    name = f"{type(weights).__name__}.{weights.name}"
    metadata.image_processor = ImageProcessorSpec(library="torchvision", name=name, config={})
    load_verified_processor(metadata, create_probe_images())

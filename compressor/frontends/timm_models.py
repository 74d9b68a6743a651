"""timm models, with timm's evaluation transform, class names and class order."""

from functools import partial
from typing import Any

from torch import nn

from compressor.core.metadata import ImageProcessorSpec, ImageRecipe, ModelMetadata
from compressor.core.optional_dependencies import import_optional_dependency
from compressor.data.image_processors import create_probe_images, load_verified_processor
from compressor.frontends.base import LoadedModel
from compressor.frontends.weights import Checkpoint


class TimmFrontend:
    """`timm:NAME`."""

    def accepts_source(self, source: object) -> bool:
        return isinstance(source, str) and source.startswith("timm:")

    def load_model(self, source: str, checkpoint: Checkpoint | None) -> LoadedModel:
        timm = import_optional_dependency("timm")
        build = partial(timm.create_model, source.removeprefix("timm:"), pretrained=not checkpoint)
        if checkpoint:
            model = build(num_classes=checkpoint.infer_class_count(build))
            checkpoint.load_into(model)
        else:
            model = build()
        return LoadedModel(model, describe_timm_model(model))


def describe_timm_model(model: Any) -> ModelMetadata:
    timm_data = import_optional_dependency("timm.data")
    class_count = _count_classes(model)
    labels = model.pretrained_cfg.get("label_names") or []
    if not labels and (subset := timm_data.infer_imagenet_subset({"num_classes": class_count})):
        labels = timm_data.ImageNetInfo(subset).label_descriptions()
    metadata = ModelMetadata(
        task=None if class_count or model.num_classes else "embedding",
        labels=list(labels) if len(labels) == class_count else [],
        class_count=class_count,
        class_order="natural",
    )
    store_timm_recipe(metadata, type(model).__name__, timm_data.resolve_model_data_config(model))
    return metadata


def store_timm_recipe(metadata: ModelMetadata, name: str, config: dict[str, Any]) -> None:
    """Set the image recipe and processor of `metadata` from the timm data config `config`."""
    config = {key: list(x) if isinstance(x, tuple) else x for key, x in config.items()}
    _, *crop = config["input_size"]
    resize = [int(side / config["crop_pct"]) for side in crop]
    recipe = ImageRecipe(
        resize=resize,
        crop=crop,
        how=config["interpolation"],
        mean=config["mean"],
        std=config["std"],
    )
    if config["crop_mode"] == "border":
        recipe["fit"], recipe["fill"] = "contain", [round(255 * x) for x in config["mean"]]
    elif config["crop_mode"] != "squash" and resize[0] == resize[1]:
        recipe["resize"] = resize[0]
    elif config["crop_mode"] != "squash":
        recipe["fit"] = "cover"
    metadata.image = recipe
    metadata.image_processor = ImageProcessorSpec(library="timm", name=name, config=config)
    load_verified_processor(metadata, create_probe_images())


def _count_classes(model: Any) -> int | None:
    """Read the classifier's weight: `num_classes` is stale after a user replaces the layer."""
    classifier = model.get_classifier()
    # A distilled model has two heads of equal size, in a tuple or in one module.
    head: nn.Module = classifier[0] if isinstance(classifier, tuple) else classifier
    sizes = [len(weight) for weight in head.parameters() if weight.ndim > 1]
    return sizes[-1] if sizes else None

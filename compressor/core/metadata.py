"""The preprocessing that a model's inputs need, and the names of its outputs."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NotRequired, TypedDict

ONNX_KEY_PREFIX = "gatecut."
ONNX_FIELDS = (
    "task",
    "labels",
    "class_indices",
    "image",
    "channels",
    "tokenizer",
    "prompt",
    "token_inputs",
    "columns",
)
"""The fields stored in delivered files. The others refer to libraries or to local paths."""

CropRounding = Literal["nearest", "truncate", "floor"]


class ImageRecipe(TypedDict):
    """The keyword arguments of `pixels.prepare_image`, which documents them."""

    resize: int | list[int] | None
    crop: list[int] | None
    how: str
    mean: list[float]
    std: list[float]
    fit: NotRequired[Literal["cover", "contain"]]
    max_size: NotRequired[int]
    size_multiple: NotRequired[int]
    crop_rounding: NotRequired[CropRounding]
    fill: NotRequired[list[int]]
    background: NotRequired[str]
    reverse_channels: NotRequired[bool]


class ImageProcessorSpec(TypedDict):
    """What `image_processors.load_image_processor` needs to rebuild a library's processor."""

    library: Literal["timm", "torchvision", "transformers"]
    name: str
    """The timm architecture, the torchvision weights, or the transformers processor class."""
    config: dict[str, Any]


class TokenizerSpec(TypedDict):
    """What `tokenization.load_text_encoder` needs to reload a library's tokenizer."""

    loader: str
    """`AutoTokenizer`, or the sentence-transformers class that loads the model."""
    source: str
    """A hub id or an absolute directory."""
    max_length: int | None


@dataclass
class ModelMetadata:
    """Set by the model's frontend, then completed from the options and the training data."""

    task: str | None = None
    labels: list[str] = field(default_factory=list)
    """The class name of each output."""
    image: ImageRecipe | None = None
    channels: int | None = None
    """The input channel count of a model without an image recipe."""
    tokenizer: dict[str, Any] | None = None
    """In the JSON format of the `tokenizers` library, with truncation enabled."""
    token_inputs: list[str] = field(default_factory=list)
    columns: list[str] = field(default_factory=list)
    """The table columns that the model takes, in input order."""
    class_indices: list[int] = field(default_factory=list)
    """With `--classes present`: the index that each output had in the original model."""
    prompt: str = ""
    """Text to prepend before tokenizing, if `tokenizer` does not insert the prompt itself."""
    image_processor: ImageProcessorSpec | None = None
    """The library's preprocessing, which `image` reproduces without torch."""
    library_tokenizer: TokenizerSpec | None = None
    """The library's tokenizer, which `tokenizer` and `prompt` reproduce without torch."""
    class_count: int | None = None
    """The output count of a timm or torchvision classifier."""
    class_order: Literal["codepoint", "natural"] = "codepoint"
    """How the model's library sorts class directories to assign their indices."""

    def to_onnx_metadata(self) -> dict[str, str]:
        """Encode each non-empty field of `ONNX_FIELDS` as JSON under `gatecut.<field>`."""
        values = {name: getattr(self, name) for name in ONNX_FIELDS}
        return {ONNX_KEY_PREFIX + name: json.dumps(x) for name, x in values.items() if x}

    @classmethod
    def from_onnx_metadata(cls, metadata: Mapping[str, str]) -> "ModelMetadata":
        """Decode the result of `to_onnx_metadata`, ignoring other keys."""
        names = [name for name in ONNX_FIELDS if ONNX_KEY_PREFIX + name in metadata]
        return cls(**{name: json.loads(metadata[ONNX_KEY_PREFIX + name]) for name in names})

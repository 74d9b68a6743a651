"""A summary of what was read from a data source, for the user to check before learning starts."""

from dataclasses import dataclass

import torch
from torch import Tensor

from compressor.data.dataset import DataSplit
from compressor.data.fields import FieldRoles
from compressor.data.images import ImageDataset
from compressor.data.table import format_names


@dataclass(frozen=True)
class SplitSummary:
    name: str
    example_count: int
    input_types: dict[str, tuple[torch.dtype, tuple[int, ...]]]
    """The dtype of each model input, and its shape in the first example."""
    label_dtype: torch.dtype | None
    roles: FieldRoles
    image_description: str = ""

    def describe(self) -> str:
        """Return one line of text, with names from the data quoted and escaped."""
        inputs = ", ".join(
            f"{format_names([name])} {_format_dtype(dtype)} {list(shape)}"
            for name, (dtype, shape) in self.input_types.items()
        )
        # The indices of (x, y) or (x,) are omitted, as they are not informative.
        has_names = self.roles not in (FieldRoles(("0",), "1"), FieldRoles(("0",)))
        if has_names and set(self.roles.inputs) != set(self.input_types):
            inputs += f" from {format_names(self.roles.inputs)}"
        labels = "no labels"
        if self.roles.label is not None:
            labels = f"{_format_dtype(self.label_dtype)} labels" if self.label_dtype else "labels"
            labels += f" from {format_names([self.roles.label])}" if has_names else ""
        parts = [f"{self.name}: {self.example_count} examples", f"inputs {inputs}", labels]
        if self.roles.ignored:
            parts.append(f"ignored {format_names(self.roles.ignored)}")
        return "; ".join(filter(None, [*parts, self.image_description]))


def summarize_split(name: str, data: DataSplit) -> SplitSummary:
    inputs, labels = next(data.iterate_batches(1))
    input_types = {key: (x.dtype, tuple(x.shape[1:])) for key, x in inputs.items()}
    label_dtype = labels.dtype if isinstance(labels, Tensor) else None
    images = data.dataset.description if isinstance(data.dataset, ImageDataset) else ""
    return SplitSummary(name, len(data), input_types, label_dtype, data.get_field_roles(), images)


def _format_dtype(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")

"""The report's Python snippet, which runs the delivered file without torch."""

import inspect
from importlib.resources import files

import jinja2

from compressor.core.metadata import ModelMetadata
from compressor.data.pixels import decode_image, prepare_image
from compressor.data.tokenization import ENCODING_FIELDS
from compressor.tasks.task import Task
from exporters.signature import Inputs


def render_snippet(metadata: ModelMetadata, task: Task, inputs: Inputs) -> str:
    """Return the source of a `predict` function for a model whose example batch is `inputs`.

    Class names, prompts and recipes are not part of the source: it reads them from the ONNX file.
    """
    environment = jinja2.Environment(
        trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined
    )
    environment.filters["repr"] = repr
    template = (files("compressor.reporting") / "snippet.py.jinja").read_text("utf-8")
    return environment.from_string(template).render(
        metadata=metadata,
        task=task,
        image_functions=f"{inspect.getsource(decode_image)}\n\n{inspect.getsource(prepare_image)}",
        encoding_fields=ENCODING_FIELDS,
        inputs={name: (list(x.shape), str(x.numpy().dtype)) for name, x in inputs.items()},
    )

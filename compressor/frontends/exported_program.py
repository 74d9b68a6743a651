"""Read and write `torch.export` programs (.pt2) with their input names and metadata."""

import io
import json
from pathlib import Path

import torch

from compressor.core.metadata import ModelMetadata
from compressor.core.sources import resolve_existing_file
from compressor.frontends.base import LoadedModel
from compressor.frontends.python_models import describe_module
from compressor.frontends.weights import Checkpoint
from compressor.graph.lowering import lower_program
from exporters.program import Program

METADATA_FILENAME = "gatecut.json"
"""The archive member that `save_program` adds."""


class ExportedProgramFrontend:
    """`file.pt2`, loaded as a `Network`: the program's own module has no eval mode."""

    def accepts_source(self, source: object) -> bool:
        return isinstance(source, str) and source.lower().endswith(".pt2")

    def load_model(self, source: str, checkpoint: Checkpoint | None) -> LoadedModel:
        extra_files = {METADATA_FILENAME: ""}
        exported = torch.export.load(resolve_existing_file(source), extra_files=extra_files)
        stored = json.loads(extra_files[METADATA_FILENAME] or "{}")
        names = stored.get("inputs", exported.graph_signature.user_inputs)
        network = lower_program(Program.from_exported(exported, names))
        if checkpoint:
            checkpoint.load_into(network)
        if not stored:
            return describe_module(network)
        return LoadedModel(network, ModelMetadata.from_onnx_metadata(stored["card"]))


def save_program(program: Program, metadata: ModelMetadata, path: Path) -> None:
    """Write `program` to `path`. A write failure raises `OSError`."""
    stored = {"inputs": list(program.example), "card": metadata.to_onnx_metadata()}
    # In memory first: torch's archive writer aborts the process if a write to a file fails.
    archive = io.BytesIO()
    torch.export.save(
        program.exported, archive, extra_files={METADATA_FILENAME: json.dumps(stored)}
    )
    path.write_bytes(archive.getbuffer())

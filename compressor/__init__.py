"""Prune a trained PyTorch model, and export it as a faster, verified ONNX file."""

from importlib import import_module
from typing import Any

from compressor.core.task_registry import register_task
from exporters.errors import CheckFailed, InputError

__all__ = ["CheckFailed", "InputError", "attach_gates", "compress", "cut", "register_task"]
_PIPELINE_MODULES = {"compress": "stages", "attach_gates": "attach", "cut": "attach"}


def __getattr__(name: str) -> Any:
    # Lazy, so that `gatecut --help` does not wait for torch.
    if name in _PIPELINE_MODULES:
        return getattr(import_module(f"compressor.pipeline.{_PIPELINE_MODULES[name]}"), name)
    raise AttributeError(name)

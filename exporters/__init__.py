"""ONNX export, with parity, accuracy and latency measured in onnxruntime."""

import os
from typing import Any

# onnxruntime reads this when it is first imported, and onnxsim imports it too.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

__all__ = ["export"]


def __getattr__(name: str) -> Any:
    # Imported lazily, so that `gatecut --help` does not import torch.
    if name == "export":
        from exporters.verified import export

        return export
    raise AttributeError(name)

"""The registered frontends."""

from typing import Any

from compressor.frontends.base import Frontend
from compressor.frontends.exported_program import ExportedProgramFrontend
from compressor.frontends.huggingface import HuggingFaceFrontend
from compressor.frontends.python_models import FactoryFrontend, ModuleFrontend
from compressor.frontends.timm_models import TimmFrontend
from compressor.frontends.torchvision_models import TorchvisionFrontend
from exporters.errors import InputError

FRONTENDS: list[Frontend[Any]] = [
    ModuleFrontend(),
    TimmFrontend(),
    TorchvisionFrontend(),
    HuggingFaceFrontend(),
    ExportedProgramFrontend(),
    FactoryFrontend(),  # last, because it accepts any `name:name`
]


def select_frontend(source: object) -> Frontend[Any]:
    """Return the first frontend that accepts `source`."""
    for frontend in FRONTENDS:
        if frontend.accepts_source(source):
            return frontend
    if isinstance(source, str):
        raise InputError(
            f"{source} names no factory, library model or program: write file.py:function, "
            "timm:NAME, torchvision:NAME, hf:ID or file.pt2, and give a state dict with --weights"
        )
    raise InputError(f"the model is a {type(source).__name__}, not an nn.Module or a name")

"""Import optional libraries, and name the extra that installs a missing one."""

import os
from importlib import import_module
from typing import Any

from exporters.errors import InputError

EXTRA_BY_LIBRARY = {
    **dict.fromkeys(("timm", "torchvision"), "vision"),
    **dict.fromkeys(("transformers", "tokenizers", "sentence_transformers"), "text"),
}


def import_optional_dependency(module: str) -> Any:
    """Import the dotted name `module`, or raise an `InputError` with the install command."""
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    try:
        return import_module(module)
    except ImportError as error:
        library = module.partition(".")[0]
        raise InputError(
            f"{library} is required: pip install 'gatecut[{EXTRA_BY_LIBRARY[library]}]'"
        ) from error

from pathlib import Path

import pytest
import torch
from torch import nn

from compressor.core.metadata import ModelMetadata
from compressor.frontends.exported_program import save_program
from exporters.capture import capture_model


def test_write_failure_raises_os_error():
    resource = pytest.importorskip("resource")
    program = capture_model(nn.Linear(256, 256), {"input": torch.randn(2, 256)})
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            save_program(program, ModelMetadata(), Path("model.pt2"))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)

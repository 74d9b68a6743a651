"""The process state under which torch traces a model, and the description of its failures."""

import builtins
import io
import logging
import traceback
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.export import _patches
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.modules import transformer

from exporters.errors import summarize_error

FRAMEWORK_DIRECTORIES = tuple(Path(file).parent for file in (torch.__file__, __file__))


@contextmanager
def configure_tracing() -> Iterator[None]:
    """Set up torch for a capture or an ONNX conversion, and silence its diagnostics."""
    with ExitStack() as stack:
        # Attention kernels differ in their strides, and a view traced after one fails on another.
        stack.enter_context(sdpa_kernel(SDPBackend.MATH))
        # Without these, torch.export silently specializes the length of an LSTM or GRU.
        stack.enter_context(_patches.register_lstm_while_loop_decomposition())
        stack.enter_context(_patches.register_gru_while_loop_decomposition())
        # nn.Transformer branches on a mask's values, only to select a faster causal kernel.
        stack.enter_context(
            patch.object(transformer, "_detect_is_causal_mask", _is_declared_causal)
        )
        # On failure torch prints and logs the partial FX graph.
        stack.enter_context(redirect_stderr(io.StringIO()))
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        stack.callback(logging.disable, logging.root.manager.disable)
        logging.disable(logging.CRITICAL)
        yield


@contextmanager
def configure_eager_execution() -> Iterator[None]:
    """Run the caller's model without gradients, compilation or the fused transformer kernels."""
    with ExitStack() as stack:
        stack.enter_context(torch.no_grad())
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        # nn.TransformerEncoder's fast path zeroes its padding, which the captured graph does not.
        mha = torch.backends.mha
        stack.callback(mha.set_fastpath_enabled, mha.get_fastpath_enabled())
        mha.set_fastpath_enabled(False)
        yield


@contextmanager
def use_symbolic_len() -> Iterator[None]:
    """Let `len(tensor)` return a symbolic size, which the built-in function would specialize."""
    builtin_len = len

    def get_length(value: Any) -> Any:
        return value.shape[0] if isinstance(value, Tensor) and value.ndim else builtin_len(value)

    with patch.object(builtins, "len", get_length):
        yield


def describe_model_error(error: BaseException) -> str:
    """Return the cause of a failure in `forward`, and the model's innermost source line."""
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if Path(frame.filename).is_file()
        and not any(map(Path(frame.filename).is_relative_to, FRAMEWORK_DIRECTORIES))
    ]
    location = describe_frame(frames[-1]) if frames else ""
    if isinstance(error, GuardOnDataDependentSymNode):
        return (
            f"a data-dependent branch or size{location}; Python control flow must not depend on "
            "tensor values, so use torch.where or torch.cond"
        )
    return f"{summarize_error(error)}{location}"


def describe_frame(frame: traceback.FrameSummary) -> str:
    """Return a source location, as a suffix for an error message."""
    return f" at {Path(frame.filename).name}:{frame.lineno}: `{(frame.line or '').strip()[:120]}`"


def _is_declared_causal(mask: Any, is_causal: bool | None = None, size: Any = None) -> bool:
    return is_causal is True

"""The exceptions of the public API, and the conversion of other exceptions to them."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager

MAX_SUMMARY_LENGTH = 300
LIBRARIES = {"torch", "onnx", "onnx_ir", "onnxruntime", "onnxscript", "onnxsim", "safetensors"}


class InputError(ValueError):
    """The model, data or settings cannot be used. The message names the cause."""


class CheckFailed(RuntimeError):
    """A result failed verification or could not be computed, so it is not written."""


def summarize_error(error: BaseException) -> str:
    """Return the type and first line of the root cause, without the wrappers that torch adds."""
    while error.__cause__:
        error = error.__cause__
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:MAX_SUMMARY_LENGTH]}"


@contextmanager
def wrap_input_errors(context: str) -> Iterator[None]:
    """Convert a failure of the user's code or files to an `InputError` starting with `context`."""
    try:
        yield
    except (InputError, CheckFailed):
        raise
    except Exception as error:
        raise InputError(f"{context} ({summarize_error(error)})") from error


@contextmanager
def wrap_library_errors() -> Iterator[None]:
    """Convert a failure inside one of `LIBRARIES` to `CheckFailed`. Also usable as a decorator.

    `OSError` and the exceptions of the caller's own callbacks keep their types.
    """
    try:
        yield
    except (InputError, CheckFailed, OSError):
        raise
    except Exception as error:
        *_, (innermost_frame, _) = traceback.walk_tb(error.__traceback__)
        modules = innermost_frame.f_globals.get("__name__", ""), type(error).__module__
        is_from_library = any(module.partition(".")[0] in LIBRARIES for module in modules)
        # torch's C++ operators raise a plain RuntimeError in the frame of their caller.
        if is_from_library or type(error) is RuntimeError:
            raise CheckFailed(f"internal error ({summarize_error(error)})") from error
        raise

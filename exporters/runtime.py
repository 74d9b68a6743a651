"""Run an ONNX file in onnxruntime, on torch tensors."""

from pathlib import Path

import numpy as np
import onnxruntime
import torch

from exporters.constraints import find_violation, get_shapes, require_constraints
from exporters.errors import InputError, wrap_input_errors
from exporters.resizing import get_batch_size
from exporters.signature import Inputs
from exporters.size_guard import load_constraints
from exporters.target import SINGLE_THREAD_CPU, Target


def resolve_provider(name: str) -> str:
    """Return the full name of an installed execution provider, given as `cuda` or in full."""
    installed = onnxruntime.get_available_providers()
    for provider in installed:
        if name.lower() in (provider.lower(), provider.lower().removesuffix("executionprovider")):
            return provider
    raise InputError(f"onnxruntime has no provider {name} here, only {', '.join(installed)}")


class Session:
    """An onnxruntime session that takes and returns torch tensors by name.

    Args:
        model: The ONNX file, or its contents.
        target: The thread count and the execution provider.
        profile: The path prefix of a profile to record.
        minimize_memory: Disable the memory arena and weight prepacking. The session is then
            too slow for latency measurements.
    """

    def __init__(
        self,
        model: Path | bytes,
        target: Target = SINGLE_THREAD_CPU,
        profile: Path | None = None,
        minimize_memory: bool = False,
    ) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = target.threads
        options.log_severity_level = 4
        # Threads that spin after a run would compete with the next model that is timed.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        options.enable_cpu_mem_arena = not minimize_memory
        options.add_session_config_entry("session.disable_prepacking", str(int(minimize_memory)))
        if profile:
            options.enable_profiling = True
            options.profile_file_prefix = str(profile)
        self.provider = resolve_provider(target.provider)
        with wrap_input_errors("onnxruntime cannot load the model"):
            self.runtime = onnxruntime.InferenceSession(
                model, options, [self.provider], enable_fallback=False
            )
        if self.provider not in self.runtime.get_providers():  # onnxruntime only warns
            raise InputError(f"{self.provider} is installed but does not start")
        self.input_names = [declared.name for declared in self.runtime.get_inputs()]
        self.output_names = [declared.name for declared in self.runtime.get_outputs()]
        self.size_constraints = load_constraints(self.runtime.get_modelmeta().custom_metadata_map)

    @classmethod
    def open(cls, path: Path, target: Target = SINGLE_THREAD_CPU) -> "Session":
        """Open a file that the user named; an error names `path`."""
        try:
            return cls(path, target)
        except InputError as error:
            raise InputError(f"{path}: {error}") from error

    def create_feed(self, inputs: Inputs) -> dict[str, np.ndarray]:
        """Return the arrays for `InferenceSession.run`, after validating their names and sizes."""
        if missing := set(self.input_names) - set(inputs):
            raise InputError(f"the data has no input named {sorted(missing)[0]}")
        require_constraints(self.size_constraints, get_shapes(inputs))
        return {name: inputs[name].contiguous().numpy() for name in self.input_names}

    def __call__(self, inputs: Inputs) -> dict[str, torch.Tensor]:
        """Return the outputs by name. A batch that exceeds a size constraint is run in parts."""
        if (size := self._find_valid_batch_size(inputs)) < get_batch_size(inputs):
            parts = [
                self({name: x[start : start + size] for name, x in inputs.items()})
                for start in range(0, get_batch_size(inputs), size)
            ]
            return {name: torch.cat([part[name] for part in parts]) for name in self.output_names}
        feed = self.create_feed(inputs)
        with wrap_input_errors("onnxruntime cannot run the model"):
            arrays = self.runtime.run(None, feed)
        return dict(zip(self.output_names, map(torch.from_numpy, arrays), strict=True))

    def _find_valid_batch_size(self, inputs: Inputs) -> int:
        """Return the largest valid size up to the batch size, or the batch size if none is."""
        batch_size = get_batch_size(inputs)
        if inputs.keys() >= set(self.input_names):
            for size in range(batch_size, 0, -1):
                if not find_violation(self.size_constraints, get_shapes(inputs, size)):
                    return size
        return batch_size

    def create_dummy_inputs(self, batch_size: int, length: int) -> Inputs:
        """Return inputs for timing: random floats, and ones, which are valid as ids and masks."""
        inputs = {}
        for declared in self.runtime.get_inputs():
            shape = [
                size if isinstance(size, int) else length if axis else batch_size
                for axis, size in enumerate(declared.shape)
            ]
            dtype = getattr(torch, declared.type.removeprefix("tensor(").removesuffix(")"))
            create = torch.rand if dtype.is_floating_point else torch.ones
            inputs[declared.name] = create(shape, dtype=dtype)
        return inputs

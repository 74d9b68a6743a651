"""Choose the training batch size, and load the teacher."""

import math

import torch

from compressor.analysis.units import Analysis
from compressor.core.job import Job
from compressor.core.settings import Settings
from compressor.core.settings.training import parse_pair
from compressor.cost import counts
from compressor.frontends.loader import load_model
from compressor.graph.lowering import lower_program
from compressor.graph.network import Network
from compressor.pipeline.capture import require_layers
from exporters.capture import capture_model
from exporters.errors import InputError
from exporters.signature import ForwardSignature, name_outputs

SMALL_MODEL_MACS = 100e6
MAX_BATCH_ELEMENTS = 1e9
"""The limit on the total size of one training batch's activations."""
SATURATING_ELEMENTS = 3e9
"""The activations of a batch above which a GPU's throughput hardly grows."""
CUDA_BYTES_PER_ELEMENT = 16
MAX_CUDA_BATCH = 256
MIN_STEPS_PER_EPOCH = 32
MIN_STEPS_FOR_LARGER_BATCH = 4000


def choose_batch_size(analysis: Analysis) -> int:
    """Return the default of `--train-batch` on a CPU."""
    size = 64 if counts.count_macs(analysis).total < SMALL_MODEL_MACS else 32
    return int(max(min(size, MAX_BATCH_ELEMENTS / _count_activations(analysis)), 2))


def choose_cuda_batch_size(analysis: Analysis, example_count: int, epochs: float | None) -> int:
    """Return the power of 2 that saturates the GPU, if memory and the step count allow it."""
    memory_elements = torch.cuda.get_device_properties().total_memory / CUDA_BYTES_PER_ELEMENT
    size = min(SATURATING_ELEMENTS, memory_elements) / _count_activations(analysis)
    size = min(size, MAX_CUDA_BATCH, example_count / MIN_STEPS_PER_EPOCH)
    if epochs:
        size = min(size, epochs * example_count / MIN_STEPS_FOR_LARGER_BATCH)
    return max(2 ** math.floor(math.log2(max(size, 1))), choose_batch_size(analysis))


def _count_activations(analysis: Analysis) -> float:
    """Return the number of elements that the network computes for one example, plus 1."""
    shapes = (s for node, s in analysis.trace.shapes.items() if node.op == "call_function")
    return (
        sum(math.prod(s) for s in shapes if isinstance(s, tuple))
        / analysis.network.example_batch_size
        + 1
    )


def load_teacher(job: Job, dense: Network, is_labeled: bool, settings: Settings) -> Network | None:
    """Return the `--teacher` network, else `dense`; None when training from scratch without one."""
    model = None if job.teacher is None else load_model(job.teacher, job.teacher_weights)[0]
    needs_teacher = settings.gates.method == "vid" or settings.training.distill not in (
        None,
        "none",
    )
    if model is None and settings.training.from_scratch and needs_teacher:
        raise InputError(
            "distilling with --from-scratch needs --teacher, as the model is untrained"
        )
    if not is_labeled and (
        settings.training.distill == "none" or (settings.training.from_scratch and model is None)
    ):
        raise InputError("the data has no labels, and there is no teacher to learn from")
    teacher = dense
    if model is not None:
        # If the teacher's parameter names differ, the inputs are passed by position.
        has_same_names = set(dense.example) <= set(ForwardSignature.from_module(model).names)
        example = dense.example if has_same_names else tuple(dense.example.values())
        teacher = lower_program(
            capture_model(model, example, dynamic_size=settings.deployment.dynamic_size)
        )
        with torch.no_grad():
            expected, actual = (
                [list(y.shape[1:]) for y in name_outputs(n.run(n.example, {})).values()]
                for n in (dense, teacher)
            )
        if expected != actual:
            raise InputError(
                f"the teacher's outputs have shapes {actual}, but the model's {expected}"
            )
    require_layers(teacher, "--pair", [parse_pair(pair)[1] for pair in settings.training.pair])
    return None if model is None and settings.training.from_scratch else teacher

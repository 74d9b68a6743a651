"""Everything before training: load the model and the data, and verify the starting point."""

import itertools
from dataclasses import dataclass
from pathlib import Path

import torch

from compressor.analysis.units import Analysis
from compressor.core.job import Job
from compressor.core.memory import reclaim_memory
from compressor.core.metadata import ModelMetadata
from compressor.core.progress import NoticeCallback, ProgressCallback, ignore_progress
from compressor.core.randomness import seed_generators
from compressor.core.settings import Settings
from compressor.data.dataset import DataSplit
from compressor.data.reader import DATA_VERSION, DataReader
from compressor.data.splits import Splits, resolve_named_sources
from compressor.frontends.loader import load_model
from compressor.frontends.stored_runs import restore_stored_model
from compressor.gates.gated import GatedNetwork
from compressor.graph.gathers import insert_gathers
from compressor.graph.network import Network
from compressor.graph.unused_tokens import skip_unused_tokens
from compressor.pipeline.capture import analyze_model, export_dense, measure_exact_speedup
from compressor.pipeline.class_selection import select_classes
from compressor.pipeline.training_setup import choose_batch_size, load_teacher
from compressor.reporting import statistics
from compressor.storage.identity import compute_run_identity
from compressor.storage.run_record import RunRecord
from compressor.storage.state_file import RunState
from compressor.tasks import validation
from compressor.tasks.selection import apply_custom_functions, select_task
from compressor.tasks.task import Task
from compressor.tasks.task_data import TaskData
from exporters.errors import InputError
from exporters.parity import require_equal
from exporters.program import Program
from exporters.resizing import resize_batch
from exporters.runtime import resolve_provider
from exporters.signature import ForwardSignature, Inputs, name_outputs

EXAMPLE_CANDIDATE_COUNT = 8


@dataclass(frozen=True)
class PreparedRun:
    state: RunState
    task_data: TaskData
    original: Analysis
    """The analysis of the dense network."""
    analysis: Analysis
    """The analysis of the network that training starts from, which equals the dense one."""
    dense_onnx: Path | None


@dataclass(frozen=True)
class _Baseline:
    """The dense model and its task, after `--classes` has been applied."""

    network: Network
    teacher: Network | None
    task_data: TaskData
    metadata: ModelMetadata
    notes: list[str]


def prepare_run(
    job: Job,
    dense_onnx: Path | None,
    progress: ProgressCallback,
    notify: NoticeCallback = ignore_progress,
    resumed: RunRecord | None = None,
) -> PreparedRun:
    """Load and validate `job`. The dense model is exported to `dense_onnx` unless that is None.

    A run that is `resumed` reads its model and data by the rules with which it was started.
    """
    resolve_provider(job.settings.deployment.provider)
    progress("Reading the model and the data", 0)
    seed_generators(job.settings.training.seed)
    model, metadata = load_model(job.model, job.weights)
    data_version = resumed.data_version if resumed else DATA_VERSION
    if resumed and data_version == 1:
        model, metadata = restore_stored_model(model, resumed.metadata)
    reader = DataReader(
        ForwardSignature.from_module(model), metadata, job.settings, version=data_version
    )
    generator_state = torch.get_rng_state().numpy().tobytes().hex()
    splits = Splits.open(job.splits, reader)
    for line in splits.describe():
        notify(line)

    progress("Capturing the model", 0)
    example, sizes_vary = _select_example(splits.train)
    settings = job.settings.replace(dynamic_size=job.settings.deployment.dynamic_size or sizes_vary)
    with splits.train.explain_model_errors():
        program, dense = analyze_model(model, example, settings)
    batch_size = settings.training.train_batch or choose_batch_size(dense)
    baseline = _prepare_baseline(
        job, settings, dense.network, splits, metadata, batch_size, is_resumed=resumed is not None
    )
    for note in baseline.notes:
        notify(note)
    if baseline.network is not dense.network:
        _verify_open_gates(program, dense, example)
        program = baseline.network.export_program()
        dense = Analysis(baseline.network, settings.transforms.keep)

    flat_inputs = dense.find_flattened_input_layers(frozen=True) if settings.has_input_gates else []
    network = skip_unused_tokens(insert_gathers(dense.network, flat_inputs)).copy()
    analysis = Analysis(network, settings.transforms.keep)
    _verify_open_gates(program, analysis, example)
    task, splits = baseline.task_data.task, baseline.task_data.splits
    record = RunRecord(
        data_sources=resolve_named_sources(job.splits) if task.is_storable else {},
        data_version=reader.version,
        data_generator_state=generator_state,
        signature=splits.train.signature,
        metadata=baseline.metadata,
        task=task.spec.to_record(),
        is_flip_invariant=validation.is_flip_invariant(
            dense.network, splits.train, task, batch_size
        ),
        notes=[*reader.notes, *baseline.notes],
        dense_size=statistics.measure_model_size(dense),
        frozen_layers=dense.list_frozen_layers(),
        identity=compute_run_identity(settings, dense.network, baseline.teacher, splits),
    )
    if dense_onnx:
        record.dense_onnx_error = export_dense(program, dense_onnx, settings)
        del model, program
        reclaim_memory(network)
        record.exact_speedup = measure_exact_speedup(dense.network, dense_onnx, settings)
    state = RunState(settings, record, network, teacher=baseline.teacher)
    return PreparedRun(state, baseline.task_data, dense, analysis, dense_onnx)


def _select_example(data: DataSplit) -> tuple[Inputs, bool]:
    """Return the largest of a few batches, and whether their examples differ in shape."""
    batches = itertools.islice(data.iterate_batches(2, seed=0), EXAMPLE_CANDIDATE_COUNT)
    candidates = [inputs for inputs, _ in batches]
    shapes = {tuple(x.shape[1:] for x in inputs.values()) for inputs in candidates}
    largest = max(candidates, key=lambda inputs: sum(x[0].numel() for x in inputs.values()))
    return largest, len(shapes) > 1


def _prepare_baseline(
    job: Job,
    settings: Settings,
    captured: Network,
    splits: Splits,
    metadata: ModelMetadata,
    batch_size: int,
    is_resumed: bool,
) -> _Baseline:
    """Select the task and the classes, and validate the data against the `captured` network."""
    validation.validate_input_shapes(captured, splits, batch_size)
    task, reads_labels = select_task(job, captured, splits, metadata, batch_size)

    def bind_task(task: Task, network: Network, metadata: ModelMetadata) -> TaskData:
        task = apply_custom_functions(job, task, reads_labels, network)
        task_data = TaskData.bind(splits, task, network, metadata.class_indices)
        validation.validate_labels(network, task_data)
        return task_data

    if reads_labels and not job.loss:
        validation.validate_class_names(captured, task, metadata.labels)
    task_data = bind_task(task, captured, metadata)
    is_labeled = task_data.splits.train.is_labeled
    if job.loss and not is_labeled:
        raise InputError("the loss needs labels, and the training data has none")
    notes = []
    if splits.train.is_labeled and not is_labeled:
        notes.append(f"The {task.spec.name} task does not use the labels in the data.")

    selection = select_classes(job, captured, task, reads_labels, task_data, metadata, is_resumed)
    with torch.no_grad():
        output_index = list(name_outputs(captured(**captured.example))).index(task.spec.output)
    network = selection.restrict_network(captured, output_index)
    metadata = selection.restrict_metadata(metadata)
    if network is not captured or selection.task is not task:
        task_data = bind_task(selection.task, network, metadata)
    if not (settings.data.allow_chance or settings.training.from_scratch):
        for name, data in task_data.splits.get_named_splits().items():
            validation.validate_above_chance(network, data, name, task_data.task, batch_size)

    teacher = load_teacher(job, captured, is_labeled, settings)
    if teacher is captured:
        teacher = network
    elif teacher is not None:
        teacher = selection.restrict_network(teacher, output_index)
    return _Baseline(network, teacher, task_data, metadata, [*notes, *selection.notes])


@torch.no_grad()
def _verify_open_gates(program: Program, analysis: Analysis, example: Inputs) -> None:
    """Require that the analyzed network, with every gate open, equals the model of `program`."""
    inputs = resize_batch(example, 3)
    outputs = GatedNetwork(analysis)(inputs, torch.ones(analysis.unit_count))
    require_equal(program.compute_reference_outputs(inputs), outputs, "model = gated model")

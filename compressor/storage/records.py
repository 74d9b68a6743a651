"""The storage format's record table: the stored name, keys and version of each dataclass.

The string literals in this module are the format, and never change. Python names appear only as
identifiers, so renaming a class or an attribute leaves stored files as they are.

To add or change a field, edit its row and append an upgrade that converts the stored fields of the
previous version. Formats 1 and 2 migrate to version 1 of each record.
"""

# ruff: noqa: C408  (attribute names are keywords, to set them apart from the stored keys)

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from compressor.core.measurement_cache import LatencyHistory, SpeedupPrediction
from compressor.core.metadata import ModelMetadata
from compressor.data.stream import StreamPosition
from compressor.gates.adam import AdamMoments
from compressor.gates.base import GatesSnapshot
from compressor.gates.regression import RunningRegression
from compressor.search.accuracy_search import AccuracySearchState, Candidate, Trial
from compressor.search.rounds import CandidateRound, PruningRound, TransformRound
from compressor.search.size_search import SizeSearchState
from compressor.search.state import GateRound, RecoveryState, SearchState
from compressor.search.unstructured import UnstructuredSearchState
from compressor.storage.run_record import RunRecord
from compressor.training.budget import BudgetSnapshot
from compressor.training.feature_pairs import FeaturePair, FeatureTap
from compressor.training.importance import ImportanceStatistics, InputMoments
from compressor.training.phase import PhaseSnapshot
from compressor.training.trainer import TrainerSnapshot
from compressor.training.vid import DistillerSnapshot, InformationBound
from exporters.kernels import Kernel
from exporters.signature import ForwardSignature

type StoredFields = dict[str, Any]


@dataclass(frozen=True)
class RecordSchema:
    name: str
    record_type: type
    keys: dict[str, str]
    """The stored key of each attribute."""
    upgrades: tuple[Callable[[StoredFields], StoredFields], ...] = ()
    """Item i converts the fields of version i + 1, still encoded, to those of version i + 2."""

    @property
    def version(self) -> int:
        return len(self.upgrades) + 1


SCHEMAS = (
    # The run
    RecordSchema(
        "run",
        RunRecord,
        dict(
            data_sources="data_sources",
            data_version="data_version",
            data_generator_state="data_generator_state",
            signature="signature",
            metadata="metadata",
            task="task",
            is_flip_invariant="is_flip_invariant",
            notes="notes",
            dense_size="dense_size",
            frozen_layers="frozen_layers",
            identity="identity",
            dense_onnx_error="dense_onnx_error",
            exact_speedup="exact_speedup",
            rounds="rounds",
            progress="progress",
            step_count="step_count",
            speedups_tried="speedups_tried",
            prediction="prediction",
        ),
    ),
    RecordSchema("signature", ForwardSignature, dict(names="names", required_count="required")),
    RecordSchema(
        "model_metadata",
        ModelMetadata,
        dict(
            task="task",
            labels="labels",
            image="image",
            channels="channels",
            tokenizer="tokenizer",
            token_inputs="token_inputs",
            columns="columns",
            class_indices="class_indices",
            prompt="prompt",
            image_processor="image_processor",
            library_tokenizer="library_tokenizer",
            class_count="class_count",
            class_order="class_order",
        ),
    ),
    RecordSchema(
        "transform_round",
        TransformRound,
        dict(progress="progress", name="name", details="details"),
    ),
    RecordSchema(
        "pruning_round",
        PruningRound,
        dict(
            progress="progress",
            unit_count="unit_count",
            kept_count="kept_count",
            expected_flops="expected_flops",
            macs_before_projection="macs_before_projection",
            macs="macs",
            gate_history="gate_history",
            cut_error="cut_error",
            drop_bound="drop_bound",
        ),
    ),
    RecordSchema(
        "candidate_round",
        CandidateRound,
        dict(
            progress="progress",
            cost_fraction="cost_fraction",
            speedup="speedup",
            int8="int8",
            drop="drop",
            drop_bound="drop_bound",
            expected_drop="expected_drop",
            passes="passes",
        ),
    ),
    # Timings
    RecordSchema(
        "latency_history",
        LatencyHistory,
        dict(
            layer_fits="layer_fits",
            speedups_by_cost="speedups_by_cost",
            measured_speedups="measured_speedups",
            prediction="prediction",
        ),
    ),
    RecordSchema("prediction", SpeedupPrediction, dict(speedup="speedup", machine="machine")),
    RecordSchema(
        "kernel",
        Kernel,
        dict(
            input_width="inputs",
            output_width="outputs",
            batch_size="batch",
            output_size="size",
            window="window",
            stride="stride",
            groups="groups",
        ),
    ),
    # The search
    RecordSchema(
        "search",
        SearchState,
        dict(
            network="network",
            finished_sizes="finished_sizes",
            strategy_state="strategy_state",
            recovery="recovery",
        ),
    ),
    RecordSchema("gate_round", GateRound, dict(importance="importance", end="end")),
    RecordSchema("importance", ImportanceStatistics, dict(scores="scores", moments="moments")),
    RecordSchema(
        "input_moments",
        InputMoments,
        dict(total="total", weight="weight", squared_weight="squared_weight"),
    ),
    RecordSchema("recovery", RecoveryState, dict(baseline="baseline")),
    RecordSchema(
        "size_search",
        SizeSearchState,
        dict(stage="stage", gate_round="gate_round", budget="budget"),
    ),
    RecordSchema("unstructured_search", UnstructuredSearchState, dict(keep_margins="keep_margins")),
    RecordSchema(
        "accuracy_search", AccuracySearchState, dict(candidates="candidates", trial="trial")
    ),
    RecordSchema(
        "candidate",
        Candidate,
        dict(network="network", feature_pairs="feature_pairs", result="result"),
    ),
    RecordSchema("trial", Trial, dict(end="end", budget="budget", gate_round="gate_round")),
    # Training
    RecordSchema(
        "trainer",
        TrainerSnapshot,
        dict(
            budget="budget",
            position="position",
            distiller="distiller",
            phase="phase",
            gates="gates",
            step_count="step_count",
        ),
    ),
    RecordSchema(
        "budget",
        BudgetSnapshot,
        dict(offset="offset", example_count="example_count", elapsed_seconds="elapsed_seconds"),
    ),
    RecordSchema(
        "phase",
        PhaseSnapshot,
        dict(
            start="start",
            step_count="step_count",
            weight_scales="weight_scales",
            moments="moments",
        ),
    ),
    RecordSchema(
        "gates",
        GatesSnapshot,
        dict(
            logits="logits",
            moments="moments",
            progress="progress",
            accumulated_lag="accumulated_lag",
            loss_gradient_norm="loss_gradient_norm",
            history="history",
            critic="critic",
        ),
    ),
    RecordSchema(
        "adam_moments", AdamMoments, dict(step="step", exp_avg="exp_avg", exp_avg_sq="exp_avg_sq")
    ),
    RecordSchema(
        "distiller",
        DistillerSnapshot,
        dict(feature_bounds="feature_bounds", output_bounds="output_bounds"),
    ),
    RecordSchema(
        "stream_position",
        StreamPosition,
        dict(window="window", batch_count="batch_count", max_length="max_length"),
    ),
    RecordSchema(
        "information_bound",
        InformationBound,
        dict(
            learns_variance="learns_variance",
            regression="regression",
            raw_variance="raw_variance",
            step_count="step_count",
        ),
    ),
    RecordSchema("regression", RunningRegression, dict(gram="gram", cross="cross", slope="slope")),
    RecordSchema(
        "feature_pair", FeaturePair, dict(student="student", teacher="teacher", weight="weight")
    ),
    RecordSchema("feature_tap", FeatureTap, dict(node="node", dim="dim")),
)

"""The stored names and keys of format 3. A change here needs an upgrade in the record's row."""

import dataclasses

import pytest

from compressor.storage.records import SCHEMAS

PINNED_KEYS = {
    ("run", 1): (
        "data_sources data_version data_generator_state signature metadata task is_flip_invariant "
        "notes dense_size frozen_layers identity dense_onnx_error exact_speedup "
        "rounds progress step_count speedups_tried prediction"
    ),
    ("signature", 1): "names required",
    ("model_metadata", 1): (
        "task labels image channels tokenizer token_inputs columns "
        "class_indices prompt image_processor library_tokenizer class_count "
        "class_order"
    ),
    ("transform_round", 1): "progress name details",
    ("pruning_round", 1): (
        "progress unit_count kept_count expected_flops macs_before_projection "
        "macs gate_history cut_error drop_bound"
    ),
    ("latency_history", 1): "layer_fits speedups_by_cost measured_speedups prediction",
    ("prediction", 1): "speedup machine",
    ("kernel", 1): "inputs outputs batch size window stride groups",
    ("search", 1): "network finished_sizes strategy_state recovery",
    ("gate_round", 1): "importance end",
    ("importance", 1): "scores moments",
    ("input_moments", 1): "total weight squared_weight",
    ("recovery", 1): "baseline",
    ("size_search", 1): "stage gate_round budget",
    ("unstructured_search", 1): "keep_margins",
    ("accuracy_search", 1): "candidates trial",
    ("candidate", 1): "network feature_pairs result",
    ("trial", 1): "end budget gate_round",
    (
        "candidate_round",
        1,
    ): "progress cost_fraction speedup int8 drop drop_bound expected_drop passes",
    ("trainer", 1): "budget position distiller phase gates step_count",
    ("budget", 1): "offset example_count elapsed_seconds",
    ("phase", 1): "start step_count weight_scales moments",
    ("gates", 1): ("logits moments progress accumulated_lag loss_gradient_norm history critic"),
    ("adam_moments", 1): "step exp_avg exp_avg_sq",
    ("distiller", 1): "feature_bounds output_bounds",
    ("stream_position", 1): "window batch_count max_length",
    ("information_bound", 1): "learns_variance regression raw_variance step_count",
    ("regression", 1): "gram cross slope",
    ("feature_pair", 1): "student teacher weight",
    ("feature_tap", 1): "node dim",
}


def test_stored_keys_are_pinned():
    stored_keys = {
        (schema.name, schema.version): sorted(schema.keys.values()) for schema in SCHEMAS
    }
    assert stored_keys == {record: sorted(keys.split()) for record, keys in PINNED_KEYS.items()}


@pytest.mark.parametrize("schema", SCHEMAS, ids=lambda schema: schema.name)
def test_schema_lists_every_attribute(schema):
    assert schema.keys.keys() == {field.name for field in dataclasses.fields(schema.record_type)}

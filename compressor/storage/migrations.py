"""Convert state files and checkpoints of formats 1 and 2 to format 3.

The functions map stored data to stored data, and produce version 1 of each record, so they do not
depend on the names of Python classes or attributes. A key that is not listed here is an error.
Run identities and decisions.json have the same keys in all formats.
"""

import json
from pathlib import Path
from typing import Any

from compressor.analysis.units import Analysis
from compressor.gates.weights import WeightGatedNetwork
from compressor.storage.codec import (
    FORMAT_VERSION,
    create_stored_record,
    decode,
    map_container,
    require_keys,
)
from exporters.errors import InputError, wrap_input_errors

type Stored = dict[str, Any]

_RECORD_NAMES = {
    "Bound": "information_bound",
    "Evidence": "importance",
    "Kernel": "kernel",
    "Moments": "input_moments",
    "Pair": "feature_pair",
    "Position": "stream_position",
    "Regression": "regression",
    "Tap": "feature_tap",
}
_RENAMED_FIELDS = {
    "Bound": {"a": "raw_variance", "steps": "step_count"},
    "Position": {"taken": "batch_count", "longest": "max_length"},
}
_FIELDS_ADDED_IN_FORMAT_2: dict[str, Stored] = {
    "Bound": {"steps": 0},
    "Regression": {"slope": None},
}
_FORMAT_1_RECORD_DEFAULTS = {
    "spent": 0.45,
    "card": {},
    "notes": [],
    "mirrors": False,
    "identity": {},
    "exact_speedup": None,
}
_SPEEDUP_KEY_PREFIX = "speed-up of "
RESTARTED_GATES_NOTE = (
    "This version finds other prunable units than the one that saved the checkpoint, so the "
    "interrupted gate training restarted from the saved weights with the remaining budget."
)


def migrate_state_header(header: Stored) -> Stored:
    """Return the header of a state file in the current format."""
    if header["format"] == FORMAT_VERSION:
        return header
    header = dict(header)
    version, settings, record = header.pop("format"), header.pop("settings"), header.pop("record")
    if version == 1:
        is_gated = "teacher" in header
        record = _FORMAT_1_RECORD_DEFAULTS | record
        record["rounds"] = record["rounds"] + [{}] * is_gated  # a round was logged after its cut
    else:
        is_gated = header.pop("is_gated")
    last_round = record["rounds"][-1] if record["rounds"] else {}
    unit_count = last_round.get("units") if _has_pending_cut(last_round) else 0
    return {
        "format": FORMAT_VERSION,
        "settings": settings,
        "record": _migrate_run_record(record),
        "networks": {role: _migrate_network(description) for role, description in header.items()},
        "gates": {"unit_count": unit_count, "rules_version": 1} if is_gated else None,
    }


def decode_checkpoint(stored: Stored, path: Path) -> Stored:
    """Return the contents of the checkpoint at `path`, given what `torch.load` read from it."""
    with wrap_input_errors(f"{path} is damaged"):
        require_known_format(stored["format"], path)
        contents = stored["contents"]
        if stored["format"] < FORMAT_VERSION:
            contents = _migrate_checkpoint(_migrate_nested_records(contents))
        return decode(contents)


def require_known_format(version: int, path: Path) -> None:
    if version > FORMAT_VERSION:
        raise InputError(f"{path} has format {version}: upgrade gatecut to open it")


def _has_pending_cut(entry: Stored) -> bool:
    """Return whether the round trained the stored gates. Otherwise those are all open."""
    return "layers_split" not in entry and "gated_vs_cut_error" not in entry


def _convert_record(
    name: str, stored: Stored, keys: dict[str, str], defaults: Stored | None = None, **added: Any
) -> Stored:
    """Create the record `name`. `keys` maps old keys to new ones, and `defaults` has old keys."""
    stored = (defaults or {}) | stored
    require_keys(f"record {name!r}", stored, keys)
    return create_stored_record(name, {new: stored[old] for old, new in keys.items()} | added)


def _migrate_network(description: Stored) -> Stored:
    return description | {"size_constraints": [], "subgraphs": {}}


def _migrate_nested_records(value: Any) -> Any:
    """Format 2 stored eight dataclasses under the names of their classes and attributes."""
    match value:
        case {"<network>": (description, tensors)}:
            return {"<network>": (_migrate_network(description), tensors)}
        case {"<record>": name, "fields": fields}:
            fields = _FIELDS_ADDED_IN_FORMAT_2.get(name, {}) | fields
            renamed = _RENAMED_FIELDS.get(name, {})
            fields = {renamed.get(key, key): item for key, item in fields.items()}
            return create_stored_record(_RECORD_NAMES[name], _migrate_nested_records(fields))
    return map_container(_migrate_nested_records, value)


def _migrate_run_record(record: Stored) -> Stored:
    record = record | {
        "arguments": create_stored_record("signature", record["arguments"]),
        "card": _migrate_metadata(record["card"]),
        "task": _migrate_task(record["task"]),
        "rounds": [_migrate_round(entry) for entry in record["rounds"]],
        "prediction": _migrate_prediction(record.get("prediction")),
    }
    keys = {
        "data": "data_sources",
        "arguments": "signature",
        "card": "metadata",
        "task": "task",
        "mirrors": "is_flip_invariant",
        "notes": "notes",
        "dense": "dense_size",
        "frozen": "frozen_layers",
        "identity": "identity",
        "dense_error": "dense_onnx_error",
        "exact_speedup": "exact_speedup",
        "rounds": "rounds",
        "spent": "progress",
        "speedups_tried": "speedups_tried",
        "prediction": "prediction",
    }
    defaults: Stored = {"speedups_tried": []}
    return _convert_record(
        "run", record, keys, defaults, data_version=1, data_generator_state=None, step_count=None
    )


def _migrate_metadata(metadata: Stored) -> Stored:
    defaults: Stored = {
        "task": None,
        "labels": [],
        "image": None,
        "channels": None,
        "tokenizer": None,
        "token_inputs": [],
        "columns": [],
        "class_indices": [],
        "prompt": "",
        "image_processor": None,
        "library_tokenizer": None,
        "class_count": None,
        "class_order": "codepoint",
    }
    return create_stored_record("model_metadata", defaults | metadata)


def _migrate_task(task: Stored) -> Stored:
    names = {
        "classes": "classification",
        "segmentation": "segmentation",
        "language": "language-model",
        "embedding": "embedding",
        "values": "regression",
    }
    fields = {key: task[key] for key in ("output", "is_probability", "variance")}
    return {"name": names[task["kind"]], **fields, "absent_classes": []}


def _migrate_prediction(prediction: Stored | None) -> Stored | None:
    return create_stored_record("prediction", prediction) if prediction else None


def _migrate_round(entry: Stored) -> Stored:
    if "layers_split" in entry:
        require_keys("round", entry, ["progress", "layers_split", "split_error"], ["drop_bound"])
        details = {key: entry[key] for key in entry.keys() - {"progress"}}
        fields = {"progress": entry["progress"], "details": details}
        return create_stored_record("transform_round", {"name": "factorization", **fields})
    keys = {
        "progress": "progress",
        "drop_bound": "drop_bound",
        "units": "unit_count",
        "kept": "kept_count",
        "expected_flops": "expected_flops",
        "macs_before_projection": "macs_before_projection",
        "macs": "macs",
        "gates": "gate_history",
        "gated_vs_cut_error": "cut_error",
    }
    return _convert_record("pruning_round", entry, keys, dict.fromkeys(keys) | {"gates": []})


def _migrate_checkpoint(contents: Stored) -> Stored:
    require_keys("checkpoint", contents, ["identity", "record", "notes", "decisions", "learner"])
    record, notes, trainer = contents["record"], contents["notes"], contents["learner"]
    if "search" in notes:  # the search continues from the saved networks with a new trial
        trainer["phase"] = None
    elif _has_stale_gates(notes, trainer["phase"], contents["identity"]):
        trainer["phase"] = None
        notes.pop("round", None)
        record["notes"].append(RESTARTED_GATES_NOTE)
    measurements, history = contents["decisions"]
    return {
        "identity": contents["identity"],
        "record": _migrate_run_record(record),
        "search": _migrate_search(notes, len(record["rounds"]), trainer["distiller"]),
        "measurements": measurements,
        "latency_history": _migrate_latency_history(history, measurements),
        "trainer": _migrate_trainer(trainer),
    }


def _has_stale_gates(notes: Stored, phase: Stored | None, identity: dict[str, str]) -> bool:
    """Return whether the logits, which are indexed by unit, no longer match the analysis."""
    if not (phase and phase["gates"]):
        return False
    analysis = Analysis(decode(notes["network"]), json.loads(identity["--keep"]))
    is_unstructured = json.loads(identity["--unstructured"])
    gate_count = WeightGatedNetwork(analysis).gate_count if is_unstructured else analysis.unit_count
    return len(phase["gates"]["logits"]) != gate_count


def _migrate_search(notes: Stored, round_count: int, distiller: Stored) -> Stored:
    """Format 2 replayed the search, and skipped the steps whose keys were in `notes`."""
    optional = ["network", "round", "is cut", "first round", "rounds", "search"]
    require_keys("search state", notes, ["sizes"], optional)
    cache, strategy_state, recovery = notes.get("round", {}), None, None
    if notes.get("is cut"):
        require_keys("recovery state", cache, ["before"])
        recovery = create_stored_record("recovery", {"baseline": cache["before"]})
    elif "search" in notes:
        strategy_state = _migrate_accuracy_search(notes["search"], notes["network"], distiller)
    elif "first round" in notes:
        strategy_state = _migrate_size_search(cache, round_count > notes["first round"])
    else:
        require_keys("round state", cache, [], ["merit"])
        if cache:
            fields = {"keep_margins": cache["merit"]}
            strategy_state = create_stored_record("unstructured_search", fields)
    fields = {
        "network": notes.get("network") or notes["sizes"][-1],
        "finished_sizes": notes["sizes"],
        "strategy_state": strategy_state,
        "recovery": recovery,
    }
    return create_stored_record("search", fields)


def _migrate_size_search(cache: Stored, has_cut_channels: bool) -> Stored:
    # "start" is from a schedule of several rounds, of which the final round replaces the rest.
    require_keys("round state", cache, [], ["evidence", "budget", "end", "until", "start"])
    gate_round, end = None, cache.get("end", cache.get("until"))
    if end is not None:
        gate_round = create_stored_record(
            "gate_round", {"importance": cache["evidence"], "end": end}
        )
    stage = "final_round" if has_cut_channels or "end" in cache else "channel_round"
    fields = {"stage": stage, "gate_round": gate_round, "budget": cache.get("budget")}
    return create_stored_record("size_search", fields)


def _migrate_accuracy_search(search: Stored, network: Stored, distiller: Stored) -> Stored:
    """Every stored network becomes a candidate that awaits evaluation; the current one is last."""
    optional = ["is recovering", "passed", "nearest", "least bound", "start", "is cut", "next step"]
    require_keys("accuracy search", search, ["path", "step", "misses"], optional)
    pairs = [pair for pair, _ in distiller["bounds"]]
    recovered = [search[key] for key in ("passed", "nearest") if key in search]
    candidates = [
        (None, pairs),
        *search["path"],
        *((each, pairs) for each in (*recovered, network)),
    ]
    records = [
        create_stored_record("candidate", {"network": each, "feature_pairs": pairs, "result": None})
        for each, pairs in candidates
    ]
    return create_stored_record("accuracy_search", {"candidates": records, "trial": None})


def _migrate_latency_history(history: Stored, measurements: Stored) -> Stored:
    keys = {
        "fits": "layer_fits",
        "speed-ups by predicted cost": "speedups_by_cost",
        "prediction": "prediction",
    }
    return _convert_record(
        "latency_history",
        history | {"prediction": _migrate_prediction(history.get("prediction"))},
        keys,
        defaults={key: {} for key in keys},
        measured_speedups={
            key: value for key, value in measurements.items() if key.startswith(_SPEEDUP_KEY_PREFIX)
        },
    )


def _migrate_trainer(trainer: Stored) -> Stored:
    require_keys("trainer", trainer, ["clock", "position", "distiller", "phase"])
    budget_keys = {"offset": "offset", "seen": "example_count", "elapsed": "elapsed_seconds"}
    distiller_keys = {"bounds": "feature_bounds", "on_outputs": "output_bounds"}
    phase = trainer["phase"] or {"weights": None, "gates": None}
    require_keys("phase", phase, ["weights", "gates"])
    fields = {
        "budget": _convert_record("budget", trainer["clock"], budget_keys),
        "position": trainer["position"],
        "distiller": _convert_record("distiller", trainer["distiller"], distiller_keys),
        "phase": phase["weights"] and _migrate_phase(phase["weights"]),
        "gates": phase["gates"] and _migrate_gates(phase["gates"]),
        "step_count": 0,  # the run record marks the total as unknown
    }
    return create_stored_record("trainer", fields)


def _migrate_phase(phase: Stored) -> Stored:
    """Format 2 keyed weights by their path in the module, which starts with `body.`."""
    phase = phase | {
        "sizes": {name.removeprefix("body."): size for name, size in phase["sizes"].items()},
        "moments": {
            name.removeprefix("body."): create_stored_record("adam_moments", moments)
            for name, moments in phase["moments"].items()
            if moments
        },
    }
    keys = {"start": "start", "steps": "step_count", "sizes": "weight_scales", "moments": "moments"}
    return _convert_record("phase", phase, keys)


def _migrate_gates(gates: Stored) -> Stored:
    moments = gates["optimizer"]["state"].get(0)
    gates = gates | {
        "optimizer": create_stored_record("adam_moments", moments) if moments else None
    }
    keys = {
        "logits": "logits",
        "optimizer": "moments",
        "done": "progress",
        "accumulated_lag": "accumulated_lag",
        "loss_pull": "loss_gradient_norm",
        "history": "history",
        "critic": "critic",
    }
    return _convert_record("gates", gates, keys, defaults={"critic": None})

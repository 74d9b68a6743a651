import onnxruntime

from compressor.core.measurement_cache import LatencyHistory, MeasurementCache, describe_machine


def test_machine_has_the_version_of_the_imported_runtime(monkeypatch):
    """onnxruntime-gpu provides the same module under another distribution name."""
    monkeypatch.setattr(onnxruntime, "__version__", "9.9.9")
    assert describe_machine()["onnxruntime"] == "9.9.9"


def test_saved_measurements_apply_only_to_their_machine():
    earlier, history = MeasurementCache(), LatencyHistory(speedups_by_cost={1.0: 2.0})
    earlier.get_or_measure("key", lambda: 1)
    assert MeasurementCache(earlier.entries, history).get_or_measure("key", lambda: 2) == 1
    other = MeasurementCache(earlier.entries | {"machine": "other"}, history)
    assert other.get_or_measure("key", lambda: 2) == 2
    assert other.history == LatencyHistory()


def test_shared_measurement_is_repeated_only_if_its_file_is_damaged(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    MeasurementCache().get_or_measure_shared("key", lambda: 1)
    assert MeasurementCache().get_or_measure_shared("key", lambda: 2) == 1
    (path,) = tmp_path.rglob("*.json")
    path.write_text("[")
    assert MeasurementCache().get_or_measure_shared("key", lambda: 3) == 3

"""Export, time and score ONNX files with code independent of gatecut."""

import os
import time
import timeit

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnxruntime
import torch


def export_with_stock_settings(model, example, path):
    """Export with torch.onnx, with a dynamic batch size and sequence length."""
    auto = torch.export.Dim.AUTO
    shapes = [{0: auto, 1: auto} if x.ndim == 2 else {0: auto} for x in example.values()]
    doubled = tuple(torch.cat([x, x]) for x in example.values())
    options = {"dynamic_shapes": shapes, "external_data": False, "verbose": False}
    torch.onnx.export(model.eval(), doubled, path, input_names=list(example), **options)


def open_session(path, threads=1):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(path, options)


def create_feed(session, tensors):
    return {x.name: y.numpy() for x, y in zip(session.get_inputs(), tensors, strict=True)}


def measure_speedups(paths, tensors, threads=1, seconds=4):
    """Return the speed-up of each of `paths[1:]` over `paths[0]`, from interleaved timings."""
    sessions = [open_session(path, threads) for path in paths]

    def measure_best_time(session):
        inputs = create_feed(session, tensors)
        return min(timeit.repeat(lambda: session.run(None, inputs), number=1, repeat=5))

    rounds, deadline = [], time.perf_counter() + seconds
    while time.perf_counter() < deadline or len(rounds) < 7:
        rounds.append(list(map(measure_best_time, sessions)))
    return np.median(np.array(rounds)[:, :1] / rounds, axis=0)[1:].tolist()


def measure_accuracy(path, examples):
    session, correct_count = open_session(path), 0
    for item in examples:
        *tensors, label = item.values() if isinstance(item, dict) else item
        logits = session.run(None, create_feed(session, [x[None] for x in tensors]))[0]
        correct_count += int(logits.argmax() == int(label))
    return 100 * correct_count / len(examples)

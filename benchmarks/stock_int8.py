"""The baseline that users try first: onnxruntime's quantizer with its recommended settings."""

import itertools
from functools import partial
from types import SimpleNamespace

import onnx
import torch
from onnxruntime import quantization
from torch.utils.data import DataLoader

CALIBRATION_BATCH_COUNT, CALIBRATION_BATCH_SIZE = 16, 8


def has_vnni():
    capabilities = torch.cpu.get_capabilities()
    return bool(capabilities.get("avx512_vnni") or capabilities.get("avx_vnni"))


def quantize_with_stock_settings(path, train, example):
    """Write `NAME-int8.onnx`: dynamic for token inputs, and static for images."""
    output_path, model = path.with_stem(f"{path.stem}-int8"), onnx.load(path)
    del model.graph.value_info[:]
    options = {
        "per_channel": True,
        "reduce_range": not has_vnni(),
        "weight_type": quantization.QuantType.QInt8,
    }
    if "input_ids" in example:
        quantization.quantize_dynamic(model, output_path, ["MatMul"], **options)
        return output_path
    dataset = train.dataset if isinstance(train, DataLoader) else train
    collate = getattr(train, "collate_fn", None)
    loader = DataLoader(dataset, CALIBRATION_BATCH_SIZE, shuffle=True, collate_fn=collate)
    batches = itertools.islice(loader, CALIBRATION_BATCH_COUNT)
    feeds = (dict.fromkeys(example, x.numpy()) for x, _ in batches)
    reader = SimpleNamespace(get_next=partial(next, feeds, None))
    unsigned = quantization.QuantType.QUInt8
    quantization.quantize_static(model, output_path, reader, activation_type=unsigned, **options)
    return output_path

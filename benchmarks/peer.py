"""The baselines: Torch-Pruning, configured per model and with gatecut's budget, and onnxsim."""

import itertools
import random
import time
from collections import defaultdict

import judge
import onnx
import onnxsim
import torch
import torch.nn.functional as F
import torch_pruning as tp
from torch.utils.data import DataLoader, default_collate

from compressor.training.precision import cpu_has_bfloat16

SCORING_BATCH_COUNT = 12
WARMUP_FRACTION = 0.05


def generate_batches(data, is_text):
    """Yield batches indefinitely. Sentences are batched by length, so none is padded."""
    by_length = defaultdict(list)
    for item in data if is_text else ():
        by_length[len(item["input_ids"])].append(item)
    while is_text:
        groups = [random.sample(group, len(group)) for group in by_length.values()]
        parts = [group[i : i + 32] for group in groups for i in range(0, len(group), 32)]
        for batch in map(default_collate, random.sample(parts, len(parts))):
            yield batch, batch.pop("label")
    loader = DataLoader(data, 32, shuffle=True, drop_last=True)
    if isinstance(data, DataLoader):
        loader = DataLoader(data.dataset, 64, True, collate_fn=data.collate_fn, drop_last=True)
    while True:
        yield from ((x.to(memory_format=torch.channels_last), y) for x, y in loader)


def compute_loss(model, batch, is_text):
    with torch.autocast("cpu", torch.bfloat16, enabled=cpu_has_bfloat16()):  # emulation is slow
        logits = model(**batch[0]).logits if is_text else model(batch[0])
    return F.cross_entropy(logits.float(), batch[1], label_smoothing=0 if is_text else 0.1)


def get_pruner_options(model, is_text):
    if not is_text:
        return {"ignored_layers": [list(model.children())[-1]]}
    layers = model.distilbert.transformer.layer
    residual_outputs = [m for layer in layers for m in (layer.attention.out_lin, layer.ffn.lin2)]
    projections = [getattr(layer.attention, f"{p}_lin") for layer in layers for p in "qkv"]
    return {
        "ignored_layers": [*residual_outputs, model.distilbert.embeddings, model.classifier],
        "num_heads": dict.fromkeys(projections, model.config.n_heads),
        "prune_num_heads": True,
        "prune_head_dims": False,
        "output_transform": lambda output: output.logits,
    }


def prune_and_fine_tune(model, data, example, path, *, ratio, is_global, block_size, seconds, seed):
    random.seed(seed), torch.manual_seed(seed)
    is_text = "input_ids" in example
    stream = generate_batches(data, is_text)
    pruner = tp.pruner.BasePruner(
        model.eval(),
        example if is_text else next(iter(example.values())),
        tp.importance.GroupTaylorImportance(),
        global_pruning=is_global,
        pruning_ratio=ratio,
        head_pruning_ratio=ratio,
        round_to=block_size,
        **get_pruner_options(model, is_text),
    )
    start = time.perf_counter()
    for batch in itertools.islice(stream, SCORING_BATCH_COUNT):
        compute_loss(model, batch, is_text).backward()
    pruner.step()

    model.train().to(memory_format=torch.channels_last).zero_grad()
    if is_text:  # the embedding table would take most of AdamW's time
        model.distilbert.embeddings.word_embeddings.requires_grad_(False)
    optimizer = torch.optim.AdamW([w for w in model.parameters() if w.requires_grad], fused=True)
    tuning_start = time.perf_counter()
    while (progress := (time.perf_counter() - tuning_start) / (start + seconds - tuning_start)) < 1:
        rate_multiplier = min(progress / WARMUP_FRACTION, (1 - progress) / (1 - WARMUP_FRACTION))
        optimizer.param_groups[0]["lr"] = (1e-4 if is_text else 2e-3) * rate_multiplier
        compute_loss(model, next(stream), is_text).backward()
        optimizer.step()
        optimizer.zero_grad()
    judge.export_with_stock_settings(model.to(memory_format=torch.contiguous_format), example, path)


def generate_calibration_feeds(data, example, count):
    for inputs, _ in itertools.islice(
        generate_batches(data, is_text := "input_ids" in example), count
    ):
        named = inputs if is_text else dict.fromkeys(example, inputs)
        yield {name: x.contiguous().numpy() for name, x in named.items()}


def prune_with_onnxsim(dense_path, data, example, sparsity):
    """Apply onnxsim's calibrated structured pruner and its refit, without training."""
    model, samples = (
        onnxsim.simplify(str(dense_path))[0],
        list(generate_calibration_feeds(data, example, 4)),
    )
    pruned = onnxsim.apply_structured_wanda_pruning(model, samples, sparsity=sparsity)
    output_path = dense_path.with_stem(f"onnxsim-{sparsity:g}")
    onnx.save(onnxsim.apply_pruning_finetune(model, pruned, samples), output_path)
    return output_path

import torch
import transformers

from compressor.analysis.units import Analysis
from compressor.cost.counts import count_macs
from compressor.graph.lowering import lower_program
from compressor.graph.unused_tokens import skip_unused_tokens
from exporters.capture import capture_model

CONFIG = transformers.BertConfig(
    vocab_size=50, hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=64
)


def test_classifier_computes_one_token_in_its_last_layer():
    ids = torch.randint(50, (3, 12))
    inputs = {"input_ids": ids, "attention_mask": (torch.arange(12) < ids[:, :1] % 9 + 2).long()}
    model = transformers.BertForSequenceClassification(CONFIG)
    network = lower_program(capture_model(model, inputs))
    optimized = skip_unused_tokens(network)
    torch.testing.assert_close(optimized(**inputs), network(**inputs))
    assert count_macs(Analysis(optimized)).total < count_macs(Analysis(network)).total / 3
    assert optimized.size_constraints == network.size_constraints != ()


def test_model_that_returns_every_token_is_unchanged():
    inputs = {"input_ids": torch.randint(50, (3, 12))}
    network = lower_program(capture_model(transformers.BertModel(CONFIG), inputs))
    assert skip_unused_tokens(network) is network

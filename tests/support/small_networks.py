"""Small models, and the analyses and gates that the training tests build from them."""

import itertools

import torch
from torch import nn

from compressor.analysis.units import Analysis
from compressor.core.settings import Settings
from compressor.gates.base import FixedPenalty
from compressor.gates.methods import create_gates
from compressor.graph.lowering import lower_program
from exporters.capture import capture_model

INPUT_WIDTH = 16
PENALTY = 3.0


def create_mlp(*hidden_widths):
    sizes = itertools.pairwise((INPUT_WIDTH, *hidden_widths, 5))
    return nn.Sequential(*(layer for size in sizes for layer in (nn.Linear(*size), nn.ReLU())))[:-1]


def analyze_module(model, example=None, keep=()):
    example = torch.randn(2, INPUT_WIDTH) if example is None else example
    return Analysis(lower_program(capture_model(model, example)), keep)


def create_test_gates(model, target=None, **options):
    """Gate `model` under `target`, by default a fixed penalty of PENALTY for each unit."""
    analysis = analyze_module(model)
    layers = torch.from_numpy(analysis.family_by_unit)
    penalty = FixedPenalty(torch.full([analysis.unit_count], PENALTY), layers)
    return create_gates(analysis, target or penalty, Settings.from_options(options))


class Residual(nn.Sequential):
    def forward(self, input):
        return input + super().forward(input)

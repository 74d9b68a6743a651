"""A directory with a model and data, and helpers that run the command line in it."""

import json
import shlex
from pathlib import Path

import numpy as np
from click.testing import CliRunner

from compressor.cli.commands import main

SOURCE = '''
import torch
from torch import nn

def mlp(width=64):
    """Predicts the argmax of the first three inputs, with some noise."""
    model = nn.Sequential(nn.Linear(8, width), nn.ReLU(), nn.Linear(width, 3))
    model[0].weight.data[:6] = torch.cat([torch.eye(3, 8), -torch.eye(3, 8)])
    model[0].bias.data[:6] = 0
    model[2].weight.data[:, :6] = 5 * torch.cat([torch.eye(3), -torch.eye(3)], 1)
    return model

def wide():
    return mlp(4096)

def untrained():
    return nn.Sequential(nn.Linear(8, 64), nn.ReLU(), nn.Linear(64, 3))

def frozen():
    return nn.Linear(8, 3)

class Branching(nn.Linear):
    def forward(self, x):
        return super().forward(x if x.sum() > 0 else -x)

def branching():
    return Branching(8, 3)
'''


def write_project():
    Path("net.py").write_text(SOURCE)
    for name, count in (("small", 200), ("large", 3000)):
        x = np.random.default_rng(count).normal(size=(count, 8))
        np.savez(f"{name}.npz", x=x, y=x[:, :3].argmax(1))


def run_command(command):
    return CliRunner().invoke(main, shlex.split(command), catch_exceptions=False)


def run_for_report(command, status=0):
    result = run_command(f"{command} --json")
    assert result.exit_code == status, result.stderr
    return json.loads(result.stdout)


def run_expecting_input_error(command):
    result = run_command(command)
    assert result.exit_code == 2, result.output
    return result.stderr.splitlines()[-1]

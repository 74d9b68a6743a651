"""The context that a network transform receives from a search."""

from compressor.cost.counts import count_macs
from compressor.cost.projection import BlockSizes
from compressor.tasks.task import TaskSpec, create_task
from compressor.training.objective import Objective
from compressor.training.precision import Precision
from compressor.transforms.base import NetworkContext
from tests.support.small_networks import analyze_module


def create_objective():
    return Objective(create_task(TaskSpec("regression", "output")), Precision(), None, None, "none")


def create_network_context(model, x, kept_fraction):
    """The goal is `kept_fraction` of the MACs, and every sample is the one batch `x`."""
    analysis = analyze_module(model.eval(), x[:2])
    cost = count_macs(analysis)
    return NetworkContext(
        analysis=analysis,
        cost=cost,
        budget=kept_fraction * cost.total,
        block_sizes=BlockSizes(),
        objective=create_objective(),
        sample_inputs=lambda fraction, batch_count: iter([{"input": x}]),
    )

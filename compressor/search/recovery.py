"""The training that follows the last cut."""

from compressor.data.dataset import Batch
from compressor.graph.network import Network
from compressor.search.context import SearchContext
from compressor.search.state import RecoveryState

MIN_IMPROVED_BATCH_FRACTION = 0.25


def recover_accuracy(
    context: SearchContext, state: RecoveryState, validation_batches: list[Batch]
) -> Network:
    """Train for the rest of the budget. Return `state.baseline` if training made the model worse.

    The losses are compared batch by batch, as a few confident errors would dominate their sum.
    """
    network = context.state.network
    context.trainer.train(network, "Recovering", 1.0, decay=True)
    with context.trainer.budget.pause():
        trained_losses = context.compute_losses(network, validation_batches)
        baseline_losses = context.compute_losses(state.baseline, validation_batches)
    improved_count = sum(a <= b for a, b in zip(trained_losses, baseline_losses, strict=True))
    is_improved = improved_count > MIN_IMPROVED_BATCH_FRACTION * len(validation_batches)
    return network if is_improved else state.baseline

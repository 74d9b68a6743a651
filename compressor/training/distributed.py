"""Data-parallel training: the leader (rank 0) updates the weights, and workers add gradients."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta

import torch
from torch import Tensor

from compressor.training.messages import Message, RaiseError
from exporters.errors import InputError

COLLECTIVE_TIMEOUT = timedelta(days=1)
"""Workers block in a collective while the leader exports, profiles and evaluates."""


class DistributedContext:
    """The device and rank of this process, among `world_size` processes."""

    def __init__(self, device: str = "cpu", rank: int = 0, world_size: int = 1) -> None:
        self.device, self.rank, self.world_size = device, rank, world_size
        self._can_broadcast = rank == 0

    @classmethod
    @contextmanager
    def join(cls, requested_device: str) -> Iterator["DistributedContext"]:
        """Join the launcher's process group, if any, and forward the leader's exceptions to it."""
        distributed = cls(_resolve_device(requested_device))
        if int(os.environ.get("WORLD_SIZE", 1)) > 1:
            from accelerate import PartialState

            state = PartialState(cpu=distributed.device == "cpu", timeout=COLLECTIVE_TIMEOUT)
            device = distributed.device if distributed.device == "cpu" else str(state.device)
            distributed = cls(device, state.process_index, state.num_processes)
        try:
            yield distributed
        except (Exception, KeyboardInterrupt) as error:
            if distributed._can_broadcast:
                with suppress(RuntimeError):  # The workers may have exited on the same error.
                    distributed.broadcast_message(RaiseError(error))
            raise

    @property
    def is_leader(self) -> bool:
        return self.rank == 0

    def broadcast_message(self, message: Message) -> None:
        """Send `message` from the leader to all workers."""
        if self.world_size > 1:
            from accelerate.utils import broadcast_object_list

            broadcast_object_list([message])

    def receive_message(self) -> Message:
        """Block a worker until the leader broadcasts."""
        from accelerate.utils import broadcast_object_list

        return broadcast_object_list([None])[0]

    @contextmanager
    def average_gradients(self, tensors: Iterable[Tensor], batch_size: int) -> Iterator[Tensor]:
        """Broadcast `tensors` before the enclosed backward pass, and average their gradients after.

        Yields a tensor of shape [1], which on exit holds the sum of all processes' `batch_size`.
        """
        from accelerate.utils import broadcast, reduce

        example_count = torch.zeros(1)
        self._can_broadcast, weights = False, list(tensors)
        self._unflatten_into(broadcast(self._flatten_tensors(weights)), weights)
        yield example_count
        for weight in weights:
            weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad
        gradients = [weight.grad for weight in weights if weight.grad is not None]
        total = reduce(self._flatten_tensors([*gradients, torch.ones(1)]) * batch_size, "sum")
        example_count.copy_(total[-1])
        self._unflatten_into(total[:-1] / total[-1], gradients)
        self._can_broadcast = self.is_leader

    def _flatten_tensors(self, tensors: list[Tensor]) -> Tensor:
        return torch.cat([x.detach().flatten().to(self.device) for x in tensors])

    @torch.no_grad()
    def _unflatten_into(self, flat: Tensor, tensors: list[Tensor]) -> None:
        for x, part in zip(tensors, flat.split([x.numel() for x in tensors]), strict=True):
            x.copy_(part.view(x.shape))


def _resolve_device(requested: str) -> str:
    checks = {"cuda": torch.cuda.is_available, "mps": torch.mps.is_available, "cpu": lambda: True}
    if requested == "auto":
        return next(name for name, is_available in checks.items() if is_available())
    if not checks[requested]():
        raise InputError(f"--device {requested}: torch finds no such device")
    return requested

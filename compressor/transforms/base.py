"""The interface of a transform: a checked rewrite that makes a model cheaper."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from compressor.analysis.units import Analysis
from compressor.core.settings import Settings
from compressor.cost.polynomial import CostPolynomial
from compressor.cost.projection import BlockSizes
from compressor.graph.network import Network
from compressor.training.objective import Objective
from exporters.errors import CheckFailed
from exporters.signature import Inputs
from exporters.target import Target


class Transform[Model, Choice](ABC):
    """A family of rewrites of a `Model`, from which a `Choice` selects one."""

    name: ClassVar[str]
    """The transform's key in the report."""

    @abstractmethod
    def apply(self, model: Model, choice: Choice) -> Model:
        """Return the rewritten model. `model` is not modified."""

    @abstractmethod
    def verify(self, model: Model, choice: Choice, result: Model, inputs: Inputs) -> float:
        """Check on `inputs` that `result` computes what `choice` specifies for `model`.

        Returns the largest error relative to the output's scale, or raises `CheckFailed`.
        """


@dataclass(frozen=True)
class TransformResult[Model]:
    model: Model
    details: dict[str, Any]
    """What was chosen, as JSON values for the report."""


class OptionalTransform[Model, Choice, Context](Transform[Model, Choice]):
    """A transform that makes its own choice, and that a run may skip."""

    @abstractmethod
    def is_enabled(self, settings: Settings) -> bool: ...

    @abstractmethod
    def choose(self, model: Model, context: Context) -> Choice | None:
        """Return the best choice, or None if no rewrite saves enough for its loss."""

    @abstractmethod
    def describe(self, choice: Choice, error: float) -> dict[str, Any]:
        """Return the report's entry for `choice`, for which `verify` returned `error`."""

    def run(self, model: Model, context: Context, inputs: Inputs) -> TransformResult[Model] | None:
        """Choose, apply and verify. Returns None if there is no choice or its check fails."""
        if (choice := self.choose(model, context)) is None:
            return None
        result = self.apply(model, choice)
        try:
            error = self.verify(model, choice, result, inputs)
        except CheckFailed:
            return None
        return TransformResult(result, self.describe(choice, error))


@dataclass(frozen=True, kw_only=True)
class NetworkContext:
    """What a network transform may use for its choice, before the gates are learned."""

    analysis: Analysis
    cost: CostPolynomial
    budget: float
    """The cost that all transforms and the gates together must reach."""
    block_sizes: BlockSizes
    objective: Objective
    sample_inputs: Callable[[float, int], Iterator[Inputs]]
    """Yields training inputs, limited by a fraction of the training budget and a batch count."""


@dataclass(frozen=True, kw_only=True)
class FileContext:
    """What a file transform may use for its choice, after the export."""

    workspace: Path
    """A temporary directory for candidate files."""
    calibration_inputs: list[Inputs]
    timing_inputs: Inputs
    target: Target
    is_accurate: Callable[[Path], bool]
    """Scores a candidate file on the validation data."""


type NetworkTransform = OptionalTransform[Network, Any, NetworkContext]
type FileTransform = OptionalTransform[Path, Any, FileContext]

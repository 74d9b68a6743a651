"""The round log: one entry for each change or evaluation that a search makes."""

from dataclasses import dataclass, field
from typing import Any, Literal

type Int8Coverage = Literal["none", "partial", "full"]
"""Which layers of a file are quantized."""


@dataclass(frozen=True)
class TransformRound:
    """A round that applied one of the network transforms."""

    progress: float
    """The fraction of the training budget that was spent when the round ended."""
    name: str
    details: dict[str, Any]

    def to_report_entry(self) -> dict[str, Any]:
        """Return the round as an item of `rounds` in report.json."""
        return {"progress": self.progress, "transform": self.name} | self.details


@dataclass(kw_only=True)
class PruningRound:
    """A round that trained gates. A figure is None if it does not apply or was not recorded."""

    progress: float | None = None
    """The fraction of the training budget that was spent when gate training ended."""
    unit_count: int | None = None
    kept_count: int | None = None
    expected_flops: float | None = None
    """The expectation under the gates' distribution, as in the L0 paper."""
    macs_before_projection: int | None = None
    macs: int | None = None
    gate_history: list[list[float]] = field(default_factory=list)
    """Rows of (fraction of the round, fraction of closed gates, fraction of open gates)."""
    cut_error: float | None = None
    """The relative error between the gated and the cut network. It is set by the cut."""
    drop_bound: float | None = None
    """The upper confidence bound of the accuracy drop, which only formats 1 and 2 recorded here."""

    def to_report_entry(self) -> dict[str, Any]:
        """Return the round as an item of `rounds` in report.json."""
        return _omit_none(
            progress=self.progress,
            units=self.unit_count,
            kept=self.kept_count,
            expected_flops=self.expected_flops,
            macs_before_projection=self.macs_before_projection,
            macs=self.macs,
            gates=self.gate_history,
            gated_vs_cut_error=self.cut_error,
            drop_bound=self.drop_bound,
        )


@dataclass(frozen=True, kw_only=True)
class CandidateRound:
    """The evaluation of one candidate of the accuracy search. Drops are in points."""

    progress: float
    """The fraction of the training budget that was spent; 0 for the uncut model."""
    cost_fraction: float
    """The predicted latency, as a fraction of the uncut model's at the same precision."""
    speedup: float
    """Measured against dense.onnx."""
    int8: Int8Coverage
    drop: float
    drop_bound: float
    """The smallest `--max-drop` that the candidate meets."""
    expected_drop: float
    """An estimate with less variance than `drop`."""
    passes: bool

    def to_report_entry(self) -> dict[str, Any]:
        """Return the round as an item of `candidates` in report.json."""
        return {
            "progress": self.progress,
            "speedup": self.speedup,
            "int8": self.int8,
            "drop": self.drop,
            "drop_bound": self.drop_bound,
            "passes": self.passes,
        }


type Round = TransformRound | PruningRound | CandidateRound


def select_fastest(candidates: list[CandidateRound]) -> int:
    """Return the index of the fastest candidate that passes. The first, uncut one always does."""
    return max(range(len(candidates)), key=lambda i: candidates[i].speedup * candidates[i].passes)


def _omit_none(**entry: Any) -> dict[str, Any]:
    return {key: value for key, value in entry.items() if value is not None}

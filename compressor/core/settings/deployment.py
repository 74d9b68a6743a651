"""Options that describe where and how the exported file runs."""

from dataclasses import dataclass

from compressor.core.settings.declaration import (
    POSITIVE,
    SettingsSection,
    declare_flag,
    declare_option,
)
from exporters.errors import InputError
from exporters.target import Target


@dataclass(frozen=True, kw_only=True)
class DeploymentSettings(SettingsSection):
    batch: int = declare_option(
        1, int, "N", "Batch size at which latency is measured.", valid=POSITIVE
    )
    threads: int = declare_option(
        1, int, "N", "Threads with which latency is measured.", valid=POSITIVE
    )
    length: int | None = declare_option(
        None, int, "N", "Sequence length at which it is measured. [64 for tokens]", valid=POSITIVE
    )
    dynamic_size: bool = declare_flag(False, "Let the file take images of any size.")
    provider: str = declare_option("cpu", str, "NAME", "The onnxruntime provider to measure on.")
    latency_table: str | None = declare_option(
        None, str, "FILE", "Target the machine that recorded the table."
    )
    int8: bool | None = declare_flag(None, "Quantize if that is faster. [with an accuracy goal]")
    opset: int = declare_option(20, int, "N", "ONNX opset of the files.")

    def validate(self) -> None:
        if self.int8 and self.latency_table:
            raise InputError("--int8 is chosen by timing, so it cannot go with --latency-table")

    @property
    def target(self) -> Target:
        return Target(self.threads, self.provider)

"""The onnxruntime configuration on which a model is deployed."""

from dataclasses import dataclass

CPU = "CPUExecutionProvider"


@dataclass(frozen=True)
class Target:
    """The intra-operator thread count and the execution provider."""

    threads: int = 1
    provider: str = CPU
    """onnxruntime's name, with or without the `ExecutionProvider` suffix, in any case."""

    @property
    def is_cpu(self) -> bool:
        return self.provider.lower() in ("cpu", CPU.lower())


SINGLE_THREAD_CPU = Target()

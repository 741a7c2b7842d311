"""Gather steps into work items of a useful size, so that small tensors share their overhead."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, Protocol, TypeVar

from quantize_cli.checkpoint.ranges import OpenFiles
from quantize_cli.checkpoint.tensors import TensorInfo
from quantize_cli.jobs.runners import Runner

Result = TypeVar("Result")
Result_co = TypeVar("Result_co", covariant=True)

BATCH_BYTES = 4 << 20


class Step(Protocol[Result_co]):
    """Work on one band of one tensor."""

    @property
    def size(self) -> int: ...

    @property
    def shard(self) -> Path: ...

    @property
    def tensors(self) -> Iterable[TensorInfo]:
        """All that it reads or writes."""

    def run(self, files: OpenFiles) -> Result_co: ...


@dataclass(slots=True)
class Batch(Generic[Result]):
    shard: Path
    size: int
    steps: list[Step[Result]]

    @property
    def files(self) -> Collection[Path]:
        return {tensor.file for step in self.steps for tensor in step.tensors}

    def run(self) -> list[Result]:
        with OpenFiles() as files:
            return [step.run(files) for step in self.steps]


def run_steps(runner: Runner, stage: str, groups: Iterable[Sequence[Step[Result]]]) -> list[list[Result]]:
    """Run each tensor's steps, and return their results in the same groups."""
    batches: list[Batch[Result]] = []
    lengths = []
    for steps in groups:
        lengths.append(len(steps))
        for step in steps:
            if not batches or batches[-1].size >= BATCH_BYTES or batches[-1].shard != step.shard:
                batches.append(Batch(step.shard, 0, []))
            batches[-1].size += step.size
            batches[-1].steps.append(step)
    results = (result for batch in runner.run(stage, batches) for result in batch)
    return [[next(results) for _ in range(length)] for length in lengths]

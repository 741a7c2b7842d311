"""Gather steps into work items of a useful size, so that small tensors share their overhead."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, Generic, Protocol, TypeVar

from quantize_cli.checkpoint.ranges import OpenFiles
from quantize_cli.checkpoint.tensors import TensorInfo
from quantize_cli.engine.interleaving import run_reordered, spread_evenly
from quantize_cli.engine.runners import Result, Result_co, Runner

BATCH_BYTES = 32 << 20
BUNDLE_BYTES = 4 << 20
MOST_IN_BUNDLE = 1024


class Sized(Protocol):
    @property
    def size(self) -> int: ...


Small = TypeVar("Small", bound=Sized)


class Step(Protocol[Result_co]):
    """Work on one band of one tensor, or on a bundle of small ones."""

    @property
    def size(self) -> int: ...

    @property
    def tensors(self) -> Sequence[TensorInfo]:
        """The tensors that the step reads or writes. It is counted under the shard of the last."""

    def run(self, files: OpenFiles) -> Result_co: ...


@dataclass(slots=True)
class Batch(Generic[Result]):
    shard: Path
    size: int
    steps: list[Step[Result]]
    open_files: Callable[[], OpenFiles] = OpenFiles

    @property
    def files(self) -> Collection[Path]:
        return {tensor.file for step in self.steps for tensor in step.tensors}

    def run(self) -> list[Result]:
        with self.open_files() as files:
            return [step.run(files) for step in self.steps]


def run_steps(runner: Runner, stage: str, groups: Iterable[Sequence[Step[Result]]]) -> Iterator[list[Result]]:
    """Run each tensor's steps, and return their results in the same groups."""
    batches, lengths = _gather(groups)
    results = _run(runner, stage, batches)
    return (list(islice(results, length)) for length in lengths)


def run_bundled(
    runner: Runner,
    stage: str,
    small: Sequence[Small | None],
    shards: Sequence[Path | None],
    bundle: Callable[[list[int], list[Small], int], Step[list[Result]]],
    steps: Callable[[int], Sequence[Step[Any]]],
    join: Callable[[int, list[Any]], Result],
) -> list[Result]:
    """The result of each item, in order. The callbacks know the items by their numbers.

    Items of one shard that have an entry in `small` share a step, which `bundle` makes from their numbers,
    those entries and their total size. Any other item has `steps` of its own, whose results are joined.
    """
    alone = [number for number, entry in enumerate(small) if entry is None]
    batches, lengths = _gather(map(steps, alone))
    bundles = list(_bundles(small, shards))
    batches += [
        Batch(shard, size, [bundle(numbers, entries, size)]) for shard, numbers, entries, size in bundles
    ]
    found = _run(runner, stage, batches)
    results: list[Any] = [None] * len(small)
    for number, length in zip(alone, lengths, strict=True):
        results[number] = join(number, list(islice(found, length)))
    for (_, numbers, _, _), bundled in zip(bundles, found, strict=True):
        for number, result in zip(numbers, bundled, strict=True):
            results[number] = result
    return results


def _gather(groups: Iterable[Sequence[Step[Result]]]) -> tuple[list[Batch[Result]], list[int]]:
    """The batches, and the length of each group."""
    batches: list[Batch[Result]] = []
    batch: Batch[Result] | None = None
    lengths = []
    for steps in groups:
        lengths.append(len(steps))
        for step in steps:
            # Records of one file share its path, and comparing paths is slow.
            shard = step.tensors[-1].file
            if batch is None or batch.size >= BATCH_BYTES or batch.shard is not shard:
                batches.append(batch := Batch(shard, 0, []))
            batch.size += step.size
            batch.steps.append(step)
    return batches, lengths


def _bundles(
    small: Sequence[Small | None], shards: Sequence[Path | None]
) -> Iterator[tuple[Path, list[int], list[Small], int]]:
    numbers: list[int] = []
    entries: list[Small] = []
    size, current = 0, Path()
    for number, (entry, shard) in enumerate(zip(small, shards, strict=True)):
        if entry is None or shard is None:
            continue
        if numbers and (size >= BUNDLE_BYTES or shard is not current or len(numbers) == MOST_IN_BUNDLE):
            yield current, numbers, entries, size
            numbers, entries, size = [], [], 0
        numbers.append(number)
        entries.append(entry)
        size, current = size + entry.size, shard
    if numbers:
        yield current, numbers, entries, size


def _run(runner: Runner, stage: str, batches: Sequence[Batch[Result]]) -> Iterator[Result]:
    """The results of all their steps, in order."""
    # Copies only write, so two at once would queue for the file.
    order = spread_evenly(type(batch.steps[0]) for batch in batches)
    finished: dict[int, list[Result]] = run_reordered(partial(runner.run, stage), batches, order)
    return chain.from_iterable(map(finished.pop, range(len(batches))))

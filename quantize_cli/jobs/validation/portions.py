"""Runs a stage some thousand tensors at a time, so that memory does not hold a step for each of them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

from quantize_cli.jobs.progress import Progress
from quantize_cli.jobs.runners import Runner

Item = TypeVar("Item")
Result = TypeVar("Result")

PORTION = 4096


@dataclass
class Portions:
    """Give `report` to the runner, and the portions of a stage add up to one progress bar."""

    progress: Progress | None
    is_on_cluster: bool
    """A cluster gets a whole stage at once, or most of its machines would wait."""
    _span: tuple[int, int, int] | None = None
    """The bytes before the running portion, in it, and in its stage."""

    def report(self, stage: str, done: int, total: int) -> None:
        before, size, in_all = self._span or (0, total, total)
        if self.progress:
            self.progress(stage, before + size * done // max(total, 1), in_all)

    def map(
        self,
        work: Callable[[Runner, Sequence[Item]], list[Result]],
        runner: Runner,
        items: Sequence[Item],
        size_of: Callable[[Item], int],
    ) -> Iterator[Result]:
        before, in_all = 0, sum(map(size_of, items))
        length = max(len(items), 1) if self.is_on_cluster else PORTION
        for start in range(0, len(items), length):
            portion = items[start : start + length]
            size = sum(map(size_of, portion))
            self._span = before, size, in_all
            yield from work(runner, portion)
            before += size
        self._span = None

"""Run work items on this machine's threads, or hand them to a cluster."""

import os
import threading
from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, Protocol, TypeVar

from quantize_cli.errors import InputError
from quantize_cli.jobs.progress import Progress
from quantize_cli.numerics.native import is_loading

Result = TypeVar("Result")
Result_co = TypeVar("Result_co", covariant=True)

MOST_DEFAULT_THREADS = 32
MOST_THREADS = 1024
PROGRESS_SECONDS = 0.1

_worker = threading.local()


class WorkItem(Protocol[Result_co]):
    """Work that depends on no other item of its stage, and gives the same result if run twice."""

    @property
    def size(self) -> int:
        """The bytes that it stands for in the progress."""

    @property
    def shard(self) -> Path:
        """The file that it writes, or else the one that it reads."""

    @property
    def files(self) -> Collection[Path]: ...

    def run(self) -> Result_co: ...


class Runner(Protocol):
    def run(self, stage: str, items: Sequence[WorkItem[Result]]) -> list[Result]:
        """The items' results, in order."""


class _Stopped(Exception):
    pass


def stop_if_asked() -> None:
    """Long items call this often, so that a failure or a signal elsewhere ends them soon."""
    stopping = getattr(_worker, "stopping", None)
    if stopping is not None and stopping.is_set():
        raise _Stopped


class ThreadRunner:
    def __init__(self, threads: int | None = None, progress: Progress | None = None) -> None:
        self._threads = int(threads or 0) or min(_usable_cores(), MOST_DEFAULT_THREADS)
        self._progress = progress

    def run(self, stage: str, items: Sequence[WorkItem[Result]]) -> list[Result]:
        """No thread reads or writes once the call has ended, however it ends."""
        results: list[Any] = [None] * len(items)
        failures: dict[int, BaseException] = {}
        waiting, stopping = enumerate(items), threading.Event()
        done = [0] * min(self._threads, len(items))

        def work(slot: int) -> None:
            _worker.stopping = stopping
            for index, item in waiting:
                try:
                    stop_if_asked()
                    results[index] = item.run()
                except _Stopped:
                    return
                except BaseException as failure:
                    failures[index] = failure
                    stopping.set()
                done[slot] += item.size

        total = sum(item.size for item in items)
        threads = [
            threading.Thread(target=work, args=(slot,), name="qz", daemon=True) for slot in range(len(done))
        ]
        try:
            for thread in threads:
                thread.start()
            for thread in threads:
                while thread.is_alive():
                    self._report(stage, sum(done), total)
                    thread.join(PROGRESS_SECONDS)
        finally:
            stopping.set()
            for thread in threads:
                # Compiling takes seconds and cannot be stopped. That thread ends at its next read.
                while thread.is_alive():
                    thread.join(PROGRESS_SECONDS)
                    if is_loading():
                        break
        if failures:
            raise failures[min(failures)]
        self._report(stage, total, total)
        return results

    def _report(self, stage: str, done: int, total: int) -> None:
        if self._progress and total:
            self._progress(stage, done, total)


def open_runner(
    threads: int | None, scheduler: str | None, progress: Progress | None
) -> AbstractContextManager[Runner]:
    if threads is not None and threads not in range(1, MOST_THREADS + 1):
        raise InputError(f"--threads must be between 1 and {MOST_THREADS}, not {threads!r}")
    if scheduler is None:
        return nullcontext(ThreadRunner(threads, progress))
    from quantize_cli.jobs.cluster import connect

    return connect(scheduler, threads, progress)


def _usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1

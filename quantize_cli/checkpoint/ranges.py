"""Read and write byte ranges of tensors. Threads never share a file position."""

import os
from pathlib import Path
from typing import Any, Self

from quantize_cli.checkpoint.failures import system_failures
from quantize_cli.checkpoint.tensors import TensorInfo
from quantize_cli.errors import CheckpointError

MOST_OPEN_FILES = 4


class OpenFiles:
    """One thread's open files. It holds only a few, whatever the number of shards."""

    def __init__(self) -> None:
        self._descriptors: dict[tuple[Path, int], int] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        while self._descriptors:
            self._close_oldest()

    def read(self, tensor: TensorInfo, offset: int, buffer: Any) -> None:
        """Fill `buffer` with the tensor's bytes from `offset` on."""
        remaining, position = _within(tensor, offset, buffer)
        try:
            descriptor = self._open(tensor.file, os.O_RDONLY)
            while remaining:
                count = os.preadv(descriptor, [remaining], position)
                if count == 0:
                    raise CheckpointError(
                        f"{tensor.file} ends inside {tensor.name}: it was cut short during the run"
                    )
                remaining, position = remaining[count:], position + count
        except OSError:
            with system_failures(tensor.file):
                raise

    def write(self, tensor: TensorInfo, offset: int, data: Any) -> None:
        """Write into a file that exists, so that a late writer cannot bring back a discarded output."""
        remaining, position = _within(tensor, offset, data)
        try:
            descriptor = self._open(tensor.file, os.O_WRONLY)
            while remaining:
                count = os.pwrite(descriptor, remaining, position)
                remaining, position = remaining[count:], position + count
        except OSError:
            with system_failures(tensor.file):
                raise

    def _open(self, path: Path, mode: int) -> int:
        descriptor = self._descriptors.get((path, mode))
        if descriptor is None:
            if len(self._descriptors) == MOST_OPEN_FILES:
                self._close_oldest()
            descriptor = self._descriptors[path, mode] = os.open(path, mode)
        return descriptor

    def _close_oldest(self) -> None:
        oldest = next(iter(self._descriptors))
        # A network file system may report a failed write only now.
        with system_failures(oldest[0]):
            os.close(self._descriptors.pop(oldest))


def _within(tensor: TensorInfo, offset: int, buffer: Any) -> tuple[memoryview, int]:
    view = memoryview(buffer).cast("B")
    if offset < 0 or tensor.start + offset + len(view) > tensor.stop:
        raise IndexError(f"{len(view)} bytes at {offset} do not lie within {tensor.name}")
    return view, tensor.start + offset

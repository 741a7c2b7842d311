"""Read and write byte ranges of tensors. Threads never share a file position."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Self

from quantize_cli.checkpoint.failures import system_failures
from quantize_cli.checkpoint.inputs import require_same_file
from quantize_cli.checkpoint.tensors import TensorInfo
from quantize_cli.errors import CheckpointError, InvalidValueError

MOST_OPEN_FILES = 4
SMALL_WRITE_BYTES = 1 << 17
GATHERED_BYTES = 1 << 21
MOST_BUFFERS = 1024
"""For one call of the system: `IOV_MAX`."""
_NO_FILE = Path()


class OpenFiles:
    """One thread's open files. It holds only a few, whatever the number of shards.

    Every write takes its file's lock, so small ones that follow each other are gathered. They reach the
    file by the time that the `with` block ends. By then, what was read is also known to come from the files
    as the run first saw them.
    """

    def __init__(self) -> None:
        self._descriptors: dict[tuple[Path, int], int] = {}
        self._latest: dict[int, tuple[Path, int]] = {}
        """By mode, the last file that was asked for. Hashing a path is slow."""
        self._gathered: dict[int, bytearray] = {}
        """Runs of bytes for one file, by the position where each ends."""
        self._gathered_file, self._gathered_size = _NO_FILE, 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        try:
            if failure is None:
                self._flush()
            # Another file's bytes may well look like bad values.
            if failure is None or failure is InvalidValueError:
                for (path, _mode), descriptor in self._descriptors.items():
                    require_same_file(path, descriptor)
        finally:
            while self._descriptors:
                self._close_oldest()

    def read(self, tensor: TensorInfo, offset: int, buffer: memoryview) -> None:
        """Fill `buffer` with the tensor's bytes from `offset` on."""
        position = _position(tensor, offset, len(buffer))
        try:
            descriptor = self._open(tensor.file, os.O_RDONLY)
            while (count := os.preadv(descriptor, [buffer], position)) < len(buffer):
                if count == 0:
                    cause = "it was cut short during the run"
                    raise CheckpointError(f"{tensor.file} ends inside {tensor.name}: {cause}")
                buffer, position = buffer[count:], position + count
        except OSError:
            with system_failures(tensor.file):
                raise

    def read_rows(self, tensor: TensorInfo, offset: int, stride: int, rows: Sequence[memoryview]) -> None:
        """Fill equal buffers with bytes that begin `stride` apart, in half the time of a `read` for each."""
        size = len(rows[0])
        first = _position(tensor, offset, (len(rows) - 1) * stride + size)
        with system_failures(tensor.file):
            descriptor = self._open(tensor.file, os.O_RDONLY)
            for number, row in enumerate(rows):
                if os.preadv(descriptor, (row,), first + number * stride) < size:
                    self.read(tensor, offset + number * stride, row)

    def read_each(self, tensors: Sequence[TensorInfo], buffers: Sequence[memoryview]) -> None:
        """Fill each buffer with the whole of its tensor. Neighbours in a file take one call between them."""
        self._transfer_each(tensors, buffers, os.preadv, os.O_RDONLY, self.read)

    def write_each(self, tensors: Sequence[TensorInfo], buffers: Sequence[memoryview]) -> None:
        """The converse of `read_each`."""
        self._transfer_each(tensors, buffers, os.pwritev, os.O_WRONLY, self.write)

    def _transfer_each(
        self,
        tensors: Sequence[TensorInfo],
        buffers: Sequence[memoryview],
        at_once: Callable[[int, list[memoryview], int], int],
        mode: int,
        alone: Callable[[TensorInfo, int, memoryview], None],
    ) -> None:
        for run, views in _neighbours(tensors, buffers):
            file, start = run[0].file, run[0].start
            try:
                is_whole = at_once(self._open(file, mode), views, start) == run[-1].stop - start
            except OSError:
                with system_failures(file):
                    raise
            if not is_whole:
                for tensor, view in zip(run, views, strict=True):
                    alone(tensor, 0, view)

    def write(self, tensor: TensorInfo, offset: int, data: memoryview | bytes) -> None:
        position, size = _position(tensor, offset, len(data)), len(data)
        if size >= SMALL_WRITE_BYTES:
            self._write(tensor.file, position, memoryview(data))
        elif size:
            if tensor.file is not self._gathered_file or self._gathered_size >= GATHERED_BYTES:
                self._flush()
            _append(self._gathered, position, data)
            self._gathered_file, self._gathered_size = tensor.file, self._gathered_size + size

    def _flush(self) -> None:
        joined: dict[int, bytearray] = {}
        for stop, run in sorted(self._gathered.items()):
            _append(joined, stop - len(run), run)
        for stop, run in joined.items():
            self._write(self._gathered_file, stop - len(run), memoryview(run))
        self._gathered, self._gathered_size = {}, 0

    def _write(self, path: Path, position: int, data: memoryview) -> None:
        """Write into a file that exists, so that a late writer cannot bring back a discarded output."""
        try:
            descriptor = self._open(path, os.O_WRONLY)
            while (count := os.pwrite(descriptor, data, position)) < len(data):
                data, position = data[count:], position + count
        except OSError:
            with system_failures(path):
                raise

    def _open(self, path: Path, mode: int) -> int:
        if (latest := self._latest.get(mode)) and latest[0] is path:
            return latest[1]
        descriptor = self._descriptors.get((path, mode))
        if descriptor is None:
            if len(self._descriptors) == MOST_OPEN_FILES:
                (oldest, _), held = next(iter(self._descriptors.items()))
                require_same_file(oldest, held)
                self._close_oldest()
            descriptor = self._descriptors[path, mode] = os.open(path, mode)
        self._latest[mode] = path, descriptor
        return descriptor

    def _close_oldest(self) -> None:
        oldest = next(iter(self._descriptors))
        self._latest.clear()
        try:
            os.close(self._descriptors.pop(oldest))
        except OSError:  # A network file system may report a failed write only now.
            with system_failures(oldest[0]):
                raise


def _neighbours(
    tensors: Sequence[TensorInfo], buffers: Sequence[memoryview]
) -> list[tuple[list[TensorInfo], list[memoryview]]]:
    """Runs of tensors that follow each other in a file, with their buffers."""
    starts, file, stop = [tensor.start for tensor in tensors], None, -1
    run: list[TensorInfo] = []
    views: list[memoryview] = []
    runs = []
    for index in sorted(range(len(starts)), key=starts.__getitem__):
        tensor, view = tensors[index], buffers[index]
        if tensor.start != stop or tensor.file is not file or len(run) == MOST_BUFFERS:
            run, views, file = [], [], tensor.file
            runs.append((run, views))
        if (stop := tensor.stop) - tensor.start != len(view):
            raise IndexError(f"{len(view)} bytes are not those of {tensor.name}")
        run.append(tensor)
        views.append(view)
    return runs


def _append(runs: dict[int, bytearray], position: int, data: memoryview | bytes | bytearray) -> None:
    run = runs.pop(position, None) or bytearray()
    run += data
    runs[position + len(data)] = run


def _position(tensor: TensorInfo, offset: int, size: int) -> int:
    if offset < 0 or tensor.start + offset + size > tensor.stop:
        raise IndexError(f"{size} bytes at {offset} do not lie within {tensor.name}")
    return tensor.start + offset

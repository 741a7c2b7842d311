"""What a reader of values is, and the buffers that readers fill."""

import threading
from typing import NamedTuple, Protocol

import numpy as np

from quantize_cli.checkpoint.ranges import OpenFiles
from quantize_cli.checkpoint.tensors import TensorInfo
from quantize_cli.numerics.elements import Element
from quantize_cli.numerics.packing import Bytes
from quantize_cli.numerics.records import aligned_empty
from quantize_cli.numerics.tiling import BAND_VALUES
from quantize_cli.weights.stopping import stop_if_asked

_thread = threading.local()


class Reader(Protocol):
    element: Element

    def read(self, start: int, stop: int) -> Bytes:
        """The values from position `start` up to `stop`, valid until the next read in the same role."""


class Reading(NamedTuple):
    """How a weight is to be read."""

    files: OpenFiles
    role: str
    """Names the buffer. Readers whose values are in use at the same time need different roles."""
    element: Element | None = None
    """What computed values are rounded to, and must fit. Without it they are F32, and may be anything."""
    ahead: int = BAND_VALUES
    """How many consecutive values will be read, for readers that have to gather them."""
    name: str = ""
    """The weight's, for a transform's messages."""


class DenseReader:
    """Reads a tensor whose bytes are its values."""

    def __init__(self, tensor: TensorInfo, element: Element, reading: Reading) -> None:
        self.element, self.tensor, self._reading = element, tensor, reading
        self._count = -1

    def read(self, start: int, stop: int) -> Bytes:
        """Reads of one length give the same array, so that a caller need not look its address up again."""
        stop_if_asked()
        size = self.element.bits // 8
        if stop - start != self._count:
            self._count, self._data = stop - start, buffer(self._reading.role, (stop - start) * size)
            self._view = self._data.data
        self._reading.files.read(self.tensor, start * size, self._view)
        return self._data


def buffer(role: str, size: int) -> Bytes:
    """This thread's buffer for `role`. Fresh memory would cost a page fault for every 4 KB."""
    held: Bytes | None = getattr(_thread, role, None)
    if held is None or held.size < size:
        held = aligned_empty(size, np.uint8)
        setattr(_thread, role, held)
    return held[:size]


def read_bytes(files: OpenFiles, tensor: TensorInfo, role: str, start: int, stop: int) -> Bytes:
    stop_if_asked()
    data = buffer(role, stop - start)
    files.read(tensor, start, data.data)
    return data


def split(stack: Bytes | memoryview, count: int) -> list[memoryview]:
    view, size = stack if isinstance(stack, memoryview) else stack.data, len(stack) // count
    return [view[start : start + size] for start in range(0, len(stack), size)]

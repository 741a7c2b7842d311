"""What a safetensors header says of a tensor.

A run makes several of these records for each tensor, so they are structs: those are built many times
faster than frozen dataclasses, and the garbage collector need not visit them.
"""

import math
from pathlib import Path

import msgspec

Shape = tuple[int, ...]

DTYPE_BITS = {
    dtype: bits
    for bits, dtypes in {
        4: "F4",
        6: "F6_E2M3 F6_E3M2",
        8: "BOOL U8 I8 F8_E4M3 F8_E5M2 F8_E4M3FNUZ F8_E5M2FNUZ F8_E8M0",
        16: "U16 I16 F16 BF16",
        32: "U32 I32 F32",
        64: "U64 I64 F64 C64",
    }.items()
    for dtype in dtypes.split()
}


def byte_size(dtype: str, shape: Shape) -> int:
    return math.prod(shape) * DTYPE_BITS[dtype] // 8


class TensorSpec(msgspec.Struct, frozen=True, gc=False):
    """A tensor that has no place in a file yet."""

    name: str
    dtype: str
    shape: Shape

    @property
    def size(self) -> int:
        return byte_size(self.dtype, self.shape)


class TensorInfo(msgspec.Struct, frozen=True, gc=False):
    """A tensor and its bytes, `start` to `stop`, counted from the beginning of `file`."""

    name: str
    dtype: str
    shape: Shape
    file: Path
    start: int
    stop: int

    @property
    def size(self) -> int:
        return self.stop - self.start

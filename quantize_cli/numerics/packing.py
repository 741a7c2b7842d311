"""How codes lie in bytes."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from quantize_cli.errors import LengthMismatchError
from quantize_cli.numerics.blocks import Shape, ceil_divide
from quantize_cli.numerics.native import kernel
from quantize_cli.numerics.records import CodeStream

Bytes = NDArray[np.uint8]


@dataclass(frozen=True, slots=True)
class Packing:
    """Codes form one stream, lowest bit first. An integer is stored plus 2^(bits-1), a float as its bits."""

    bits: int
    row_alignment: int = 1
    """Each row is filled with zeros to a multiple of this many bits."""
    twos_complement: bool = False
    """Store integers as plain signed bytes instead. Only for 8 bits."""

    def row_bits(self, columns: int) -> int:
        return ceil_divide(columns * self.bits, self.row_alignment) * self.row_alignment

    def first_bit(self, position: int, columns: int) -> int:
        """Where the row that starts with value number `position` starts."""
        return (
            position * self.bits if self.row_alignment == 1 else position // columns * self.row_bits(columns)
        )

    def size(self, rows: int, columns: int) -> int:
        return ceil_divide(rows * self.row_bits(columns), 8)

    def stream(self, address: int, rows: int, columns: int) -> CodeStream:
        flipped = 0x80 if self.twos_complement else 0
        return CodeStream(address, 0, self.bits, self.row_bits(columns), flipped, rows, columns)


def require_size(what: str, expected: int, actual: int) -> None:
    if expected != actual:
        raise LengthMismatchError(f"{what}: expected a size of {expected}, but it is {actual}")


def require_shape(what: str, expected: Shape, actual: Shape) -> None:
    if expected != actual:
        raise LengthMismatchError(f"{what}: expected a shape of {expected}, but it is {actual}")


def pack(codes: NDArray[np.uint16], packing: Packing) -> Bytes:
    """A matrix of unsigned codes as a stream."""
    codes = np.ascontiguousarray(codes, np.uint16)
    packed = np.empty(packing.size(*codes.shape), np.uint8)
    if codes.size:
        kernel("bitstream.pack")(codes.ctypes.data, packing.stream(packed.ctypes.data, *codes.shape))
    return packed


def unpack(packed: Bytes, rows: int, columns: int, packing: Packing) -> NDArray[np.uint16]:
    packed = np.ascontiguousarray(packed)
    require_size("packed codes", packing.size(rows, columns), packed.nbytes)
    codes = np.empty((rows, columns), np.uint16)
    if codes.size:
        kernel("bitstream.unpack")(packing.stream(packed.ctypes.data, rows, columns), codes.ctypes.data)
    return codes

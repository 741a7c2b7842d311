"""Cut a tensor into pieces that can be worked on apart. Positions count values along the matrix view."""

import math
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import NamedTuple

from quantize_cli.numerics.blocks import Block, Shape, ceil_divide
from quantize_cli.numerics.packing import Bytes

STRIP_VALUES = 1 << 12
"""What a kernel passes over several times, so it should stay in the first-level cache."""
TILE_VALUES = 1 << 19
"""What is read, hashed and handed to a kernel at once."""
RUN_BYTES = 1 << 19
"""The output of several tiles, which is hashed and written at once."""
BAND_VALUES = 1 << 22
"""What one thread takes at once."""

Read = Callable[[int, int], Bytes]
"""The bytes of the values from one position up to another, valid until the next call."""
See = Callable[[Bytes], object]
"""Is shown the bytes of each value once, in order, while they are in the cache."""


class Matrix(NamedTuple):
    """Equal rows of values, the first at position `start` and under scale `first_block`."""

    start: int
    rows: int
    columns: int
    block_rows: int
    block_columns: int
    first_block: int = 0
    first_row: int = 0
    """Where the first row lies within its block."""

    @property
    def stop(self) -> int:
        return self.start + self.rows * self.columns

    @property
    def across(self) -> int:
        return ceil_divide(self.columns, self.block_columns)

    @property
    def blocks(self) -> int:
        return ceil_divide(self.first_row + self.rows, self.block_rows) * self.across

    def cut(self, top: int, rows: int) -> "Matrix":
        """Up to `rows` rows, from row `top` on."""
        blocks_above, first_row = divmod(self.first_row + top, self.block_rows)
        return Matrix(
            self.start + top * self.columns,
            min(rows, self.rows - top),
            self.columns,
            self.block_rows,
            self.block_columns,
            self.first_block + blocks_above * self.across,
            first_row,
        )

    def slices(self, rows: int) -> Iterator["Matrix"]:
        return (self.cut(top, rows) for top in range(0, self.rows, rows))

    def stacks(self, row_bits: int) -> bool:
        """Whether it ends with a block and a byte, so that several in a row form one taller matrix."""
        return self.rows % self.block_rows == 0 and self.rows * row_bits % 8 == 0

    def rows_in(self, values: int, multiple: int = 1) -> int:
        """About how many rows hold `values`, as a positive multiple of `multiple`."""
        return max(values // (self.columns * multiple), 1) * multiple


@lru_cache(maxsize=1024)
def matrices(shape: Shape, block: Block) -> tuple[Matrix, ...]:
    """A tensor as the kernels see it: none if it is empty, and otherwise usually one.

    A single row of small blocks, such as a flat tensor, could be too long to hold. It is folded into rows
    of whole blocks and whole bytes, and what is left over becomes a second matrix.
    """
    rows, columns = block.matrix_shape(shape)
    block_rows, block_columns = block.extent(rows, columns)
    if rows * columns == 0:
        return ()
    unit = math.lcm(block_columns, 8)
    width = max(STRIP_VALUES // unit, 1) * unit
    if not (block.flattened or len(shape) < 2) or columns <= width:
        return (Matrix(0, rows, columns, block_rows, block_columns),)
    folded = Matrix(0, columns // width, width, 1, block_columns)
    rest = columns % width
    return (folded, Matrix(folded.stop, 1, rest, 1, block_columns, folded.blocks)) if rest else (folded,)


def covering(whole: tuple[Matrix, ...], start: int, stop: int) -> list[Matrix]:
    """The rows that hold any position from `start` up to `stop`."""
    found = []
    for matrix in whole:
        if start <= matrix.start and matrix.stop <= stop:
            found.append(matrix)
        elif start < matrix.stop and matrix.start < stop:
            top = max(start - matrix.start, 0) // matrix.columns
            found.append(matrix.cut(top, ceil_divide(stop - matrix.start, matrix.columns) - top))
    return found


def band_values(whole: tuple[Matrix, ...], about: int) -> int:
    """The values in a band: whole blocks, in a multiple of 32 rows so that packed tensors cut at a word."""
    first = whole[0]
    return first.rows_in(about, math.lcm(first.block_rows, 32)) * first.columns

"""Which values of a tensor share a scale."""

import math
from dataclasses import dataclass
from numbers import Integral
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from quantize_cli.errors import InvalidBlockError

Shape = tuple[int, ...]
Granularity = Literal["tensor", "channel", "group", "block", "flat"]


def ceil_divide(amount: int, unit: int) -> int:
    return -(-amount // unit)


@dataclass(frozen=True, slots=True)
class Block:
    """The rows × columns under one scale, where None means all of them.

    A tensor is viewed as a matrix: `axis` gives the rows, and the other dimensions, flattened, the
    columns. A vector or a `flattened` tensor is a single row. Blocks at the far edges may be smaller.
    """

    rows: int | None
    columns: int | None
    axis: int = 0
    flattened: bool = False

    def __post_init__(self) -> None:
        for size in (self.rows, self.columns):
            if size is not None and (not isinstance(size, Integral) or size < 1):
                raise InvalidBlockError(f"a block's size must be a whole number from 1 up, not {size!r}")
        if not isinstance(self.axis, Integral):
            raise InvalidBlockError(f"an axis must be a whole number, not {self.axis!r}")
        # numpy's integers would overflow in the arithmetic on positions.
        for name in ("rows", "columns", "axis"):
            if (number := getattr(self, name)) is not None:
                object.__setattr__(self, name, int(number))
        if self.flattened and (self.rows != 1 or self.columns is None or self.axis != 0):
            raise InvalidBlockError("a flat block has a length, but neither rows nor an axis")

    @staticmethod
    def tensor() -> "Block":
        """One scale for everything."""
        return Block(None, None)

    @staticmethod
    def channel(axis: int = 0) -> "Block":
        """One scale for each index along `axis`."""
        return Block(1, None, axis)

    @staticmethod
    def group(size: int, axis: int = 0) -> "Block":
        """One scale for each run of `size` values in a row."""
        return Block(1, size, axis)

    @staticmethod
    def grid(rows: int, columns: int, axis: int = 0) -> "Block":
        """One scale for each rectangle."""
        return Block(rows, columns, axis)

    @staticmethod
    def flat(size: int) -> "Block":
        """One scale for each run of `size` values of the flattened tensor, across rows."""
        return Block(1, size, flattened=True)

    @property
    def granularity(self) -> Granularity:
        if self.flattened:
            return "flat"
        if self.rows == 1:
            return "channel" if self.columns is None else "group"
        return "tensor" if self.rows is None and self.columns is None else "block"

    def row_axis(self, shape: Shape) -> int:
        """`axis`, counted from the front."""
        rank = max(len(shape), 1)
        if not -rank <= self.axis < rank:
            raise InvalidBlockError(f"a tensor of shape {list(shape)} has no axis {self.axis}")
        return self.axis % rank

    def matrix_shape(self, shape: Shape) -> tuple[int, int]:
        """The rows and columns of a tensor's matrix view."""
        axis = self.row_axis(shape)
        if self.flattened or len(shape) < 2:
            return 1, math.prod(shape)
        return shape[axis], math.prod(shape[:axis] + shape[axis + 1 :])

    def extent(self, rows: int, columns: int) -> tuple[int, int]:
        """The rows and columns of a whole block in a matrix of this size."""
        return max(min(self.rows or rows, rows), 1), max(min(self.columns or columns, columns), 1)

    def scale_shape(self, shape: Shape) -> tuple[int, int]:
        """How many blocks lie down and across the matrix view."""
        rows, columns = self.matrix_shape(shape)
        block_rows, block_columns = self.extent(rows, columns)
        return ceil_divide(rows, block_rows), ceil_divide(columns, block_columns)

    def count(self, shape: Shape) -> int:
        """How many blocks a tensor of this shape has."""
        return math.prod(self.scale_shape(shape))

    def index(self, shape: Shape) -> NDArray[np.int64]:
        """For each value of a tensor, the position of its scale among the flattened scales."""
        rows, columns = self.matrix_shape(shape)
        block_rows, block_columns = self.extent(rows, columns)
        first_in_row = np.arange(rows, dtype=np.int64) // block_rows * self.scale_shape(shape)[1]
        return self.from_matrix(first_in_row[:, None] + np.arange(columns) // block_columns, shape)

    def to_matrix(self, tensor: NDArray[Any]) -> NDArray[Any]:
        """The matrix view of `tensor`."""
        matrix_shape = self.matrix_shape(tensor.shape)
        return np.moveaxis(np.atleast_1d(tensor), self.axis, 0).reshape(matrix_shape)

    def from_matrix(self, matrix: NDArray[Any], shape: Shape) -> NDArray[Any]:
        """The tensor of `shape` whose matrix view is `matrix`."""
        axis = self.row_axis(shape)
        if axis == 0:
            return matrix.reshape(shape)
        return np.moveaxis(matrix.reshape(shape[axis], *shape[:axis], *shape[axis + 1 :]), 0, axis)

    def __str__(self) -> str:
        size = {
            "group": f" {self.columns}",
            "flat": f" {self.columns}",
            "block": f" {self.rows or 'all'}x{self.columns or 'all'}",
        }.get(self.granularity, "")
        return self.granularity + size + (f" axis {self.axis}" if self.axis else "")

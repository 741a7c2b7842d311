"""The C structures that Python hands to the compiled kernels."""

from ctypes import Structure, c_double, c_float, c_int64, c_void_p
from enum import IntEnum
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from quantize_cli.numerics.elements import Element
from quantize_cli.numerics.error_stats import ErrorStats

LANES = 16
ROWS_AT_ONCE, COLUMNS_AT_ONCE = 8, 512
"""The part of a low-rank product that is summed before it is added to a weight."""
FEEDBACK_ROWS = 4 * LANES
"""The rows that GPTQ's loop rounds at once."""
QUERIES_AT_ONCE = 4
"""The queries that share one pass over the keys and values."""
LOWEST, HIGHEST, ENERGY, ERRORS = range(4)
"""What is measured of a block, in order. There are errors for each candidate scale."""
MOST_CANDIDATES = 4
CACHE_LINE_BYTES = 64
SMALLEST_NORMAL_F32 = 2.0**-126
FAINT = 2.0**-40
"""Where all of a row lies below this, the squares of its errors could underflow F32."""
NEGLIGIBLE = 2.0**-25
"""Half of F16's smallest number. A sub-block that lies below it is stored as zeros."""
SCALE_SHORTFALL = 1 - 2.0**-10
"""Only a subnormal F16 can round to less than this share of a number."""
LEAST_VARIANCE = 2.0**-5
"""Codes that vary less than this are all one code, and cannot fix both a scale and a min."""


class BytePointer(c_void_p):
    points_to = "uint8"


class CodePointer(c_void_p):
    points_to = "uint16"


class ZeroPointPointer(c_void_p):
    points_to = "int16"


class FloatPointer(c_void_p):
    points_to = "float32"


class IntegerPointer(c_void_p):
    points_to = "int32"


class PositionPointer(c_void_p):
    points_to = "int64"


class Stage(IntEnum):
    """Blocks that fit in a tile are quantized in one call. Taller ones take one pass for each stage."""

    ALL = 0
    RANGES = 1
    TRIALS = 2
    CODES = 3


class Variant(NamedTuple):
    """What a kernel knows when it is compiled. All else that sets schemes apart is data."""

    integer_codes: bool = False
    ragged: bool = False
    """Whether a block's row can end within a run of lanes."""

    @staticmethod
    def of(element: Element, columns: int, block_columns: int) -> "Variant":
        return Variant(element.is_integer, bool(columns % LANES or block_columns % LANES))

    def __str__(self) -> str:
        return ("integer" if self.integer_codes else "float") + ("_ragged" if self.ragged else "")


class Grid(Structure):
    """An `Element`."""

    _fields_ = (
        ("bits", c_int64),
        ("mantissa_bits", c_int64),
        ("smallest", c_float),
        ("largest", c_float),
        ("smallest_normal", c_float),
        ("smallest_scale", c_float),
    )


class DenseTile(Structure):
    _fields_ = (("element", Grid), ("data", BytePointer))


class CodeStream(Structure):
    """Rows of codes as a bit stream. See `Packing`."""

    _fields_ = (
        ("data", BytePointer),
        ("first_bit", c_int64),
        ("bits", c_int64),
        ("row_bits", c_int64),
        ("flipped_bits", c_int64),
        ("rows", c_int64),
        ("columns", c_int64),
    )


class Blocks(Structure):
    """How a tile divides. Its first row is row `first_row` of the first row of blocks."""

    _fields_ = (("rows", c_int64), ("columns", c_int64), ("across", c_int64), ("first_row", c_int64))


class Scales(Structure):
    _fields_ = (
        ("element", Grid),
        ("data", BytePointer),
        ("zero_points", ZeroPointPointer),
        ("symmetric", c_int64),
        ("global_scale", c_float),
    )


class QuantizedTile(Structure):
    _fields_ = (("element", Grid), ("codes", CodeStream), ("blocks", Blocks), ("scales", Scales))


class Strip(Structure):
    """Room for the few rows that a kernel works on at once, and for one row's codes.

    The rest is the encoder's. A segment is one row of a block: `bounds` says where each starts, and `owners`
    whose it is. `measures` holds `capacity` segments for each measure, or with `keeps_rows` a whole tile's.
    """

    _fields_ = (
        ("rows", c_int64),
        ("values", FloatPointer),
        ("codes", CodePointer),
        ("bounds", PositionPointer),
        ("owners", PositionPointer),
        ("partials", FloatPointer),
        ("measures", FloatPointer),
        ("capacity", c_int64),
        ("keeps_rows", c_int64),
    )


class Search(Structure):
    """A strip's candidate scales. Each array holds `capacity` blocks, and the last four so many for each.

    From `lowest` to `errors`, the measures lie side by side.
    """

    _fields_ = (
        ("stage", c_int64),
        ("candidates", c_int64),
        ("capacity", c_int64),
        ("signed", c_int64),
        ("outlier_share", c_float),
        ("ratios", FloatPointer),
        ("lowest", FloatPointer),
        ("highest", FloatPointer),
        ("energies", FloatPointer),
        ("steps", FloatPointer),
        ("scales", FloatPointer),
        ("inverses", FloatPointer),
        ("zero_points", FloatPointer),
        ("errors", FloatPointer),
    )


class Levels(Structure):
    """What a solver may round to: the numbers of an element, or else those of an ascending table."""

    _fields_ = (("element", Grid), ("is_float", c_int64), ("table_size", c_int64), ("table", FloatPointer))


class ColumnRun(Structure):
    """See `calibration.methods.columns.Run`. `errors` and `best` are the results."""

    _fields_ = (
        *((name, c_int64) for name in ("columns", "rows", "candidates", "step_stride")),
        *((name, FloatPointer) for name in ("values", "steps", "feedback", "minima", "costs", "moves")),
        ("errors", FloatPointer),
        ("best", FloatPointer),
    )


class Heads(Structure):
    """A tensor of [samples, heads, tokens, width], whose last stride is 1."""

    _fields_ = (
        ("tile", DenseTile),
        *((name, c_int64) for name in ("heads", "tokens", "width")),
        *((name, c_int64) for name in ("sample_stride", "head_stride", "token_stride")),
    )


class Attention(Structure):
    """`rooms` holds `room_size` zeros for each thread. `claims` counts the rooms and heads taken."""

    _fields_ = (
        *((name, Heads) for name in ("query", "key", "value", "output")),
        *((name, c_int64) for name in ("samples", "is_causal", "room_size")),
        ("rooms", FloatPointer),
        ("claims", PositionPointer),
        ("scale", c_float),
    )


class LowRank(Structure):
    """An update of some rows. See `dense.add_low_rank`."""

    _fields_ = (
        ("rows", c_int64),
        ("columns", c_int64),
        ("rank", c_int64),
        ("scale", c_float),
        ("left", FloatPointer),
        ("right", FloatPointer),
    )


class Ends(Structure):
    """A range of whole numbers, and the end that a block's largest takes."""

    _fields_ = (("low", c_float), ("high", c_float), ("farthest", c_float))


class BlockGrid(Structure):
    """A `BlockType`, with the `Piece`s of its layout. `table` counts the levels, if they are uneven."""

    _fields_ = (
        *((name, c_int64) for name in ("values", "size", "sub_block", "sub_blocks", "table", "piece_count")),
        ("pieces", IntegerPointer),
        ("levels", FloatPointer),
        ("midpoints", FloatPointer),
        ("scale", Grid),
        ("usable", Ends),
        ("sub_scales", Ends),
        ("sub_mins", Ends),
    )


class BlockSearch(Structure):
    """A `Recipe`."""

    _fields_ = (
        ("candidate_count", c_int64),
        ("neighbour_count", c_int64),
        ("candidates", FloatPointer),
        ("neighbours", FloatPointer),
    )


class BlockRoom(Structure):
    """Room for as many blocks as there are lanes. `rows` holds them in order, the others one in each lane."""

    _fields_ = (
        *((name, FloatPointer) for name in ("rows", "values", "importance", "places", "steps", "mins")),
        ("numbers", IntegerPointer),
        ("words", IntegerPointer),
    )


class Totals(Structure):
    """The running sums of an `ErrorStats`."""

    _fields_ = (
        ("squared_signal", c_double),
        ("squared_error", c_double),
        ("absolute_error", c_double),
        ("max_abs_error", c_double),
        ("peak", c_double),
        ("misscaled_energy", c_double),
    )

    def stats(self, count: int) -> ErrorStats:
        return ErrorStats(
            count,
            self.squared_signal,
            self.squared_error,
            self.absolute_error,
            self.max_abs_error,
            self.peak,
            self.misscaled_energy,
        )


def aligned_empty(count: int, dtype: DTypeLike) -> NDArray[Any]:
    """An array that starts on a cache line, so that no vector load straddles two."""
    size = count * np.dtype(dtype).itemsize
    room = np.empty(size + CACHE_LINE_BYTES, np.uint8)
    skip = -room.ctypes.data % CACHE_LINE_BYTES
    return room[skip : skip + size].view(dtype)


@cache
def grid_of(element: Element) -> Grid:
    return Grid(
        element.bits,
        element.mantissa_bits or 0,
        element.smallest,
        element.largest,
        max(2.0**element.smallest_normal_exponent, SMALLEST_NORMAL_F32),
        element.smallest_scale,
    )

"""Drive the encoding kernel over a matrix, tile by tile, in memory that does not grow with its rows."""

import ctypes
import threading
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from quantize_cli.numerics.blocks import ceil_divide
from quantize_cli.numerics.clipping import clipping_ratios, outlier_share
from quantize_cli.numerics.elements import F16, F32, Element
from quantize_cli.numerics.error_stats import ErrorStats
from quantize_cli.numerics.native import kernel
from quantize_cli.numerics.packing import Bytes, Packing, require_size
from quantize_cli.numerics.records import (
    ENERGY,
    ERRORS,
    LANES,
    MOST_CANDIDATES,
    Blocks,
    DenseTile,
    QuantizedTile,
    Scales,
    Search,
    Stage,
    Strip,
    Totals,
    Variant,
    aligned_empty,
    grid_of,
)
from quantize_cli.numerics.schemes import Scheme
from quantize_cli.numerics.tiling import RUN_BYTES, STRIP_VALUES, TILE_VALUES, Matrix, Read, See

LARGEST_STRIP_VALUES = 1 << 16
LARGEST_TILE_VALUES = 1 << 21
MOST_ENCODERS = 8

Survey = tuple[float, ...]
"""The measures of a block that threads share, from `LOWEST` on."""

_thread = threading.local()


class EncodedRows(NamedTuple):
    """Some rows' share of the matrix's arrays, valid until the next ones are encoded."""

    codes: Bytes
    scales: Bytes
    zero_points: NDArray[np.int16]


Runs = Iterable[tuple[EncodedRows, ErrorStats]]
"""The runs of one matrix, each with the errors so far."""


def global_scale_for(peak: float, scheme: Scheme) -> float:
    """The global scale that gives the block holding `peak` the largest scale."""
    if not (scheme.has_global_scale and 0 < peak <= F32.largest):
        return 1.0
    # The cap keeps every block's step, and its reciprocal, a normal F32.
    return float(np.float32(min(scheme.scale.largest * scheme.element.largest / peak, 2.0**100)))


def find_peak(matrix: Matrix, read: Read, element: Element) -> float:
    """The largest magnitude among F32, F16 or BF16 values, which order as their bit patterns do."""
    pattern = 0
    for tile in matrix.slices(matrix.rows_in(TILE_VALUES)):
        data = read(tile.start, tile.stop)
        signed, unsigned = (int(data.view(f"<{kind}{element.bits // 8}").max()) for kind in "iu")
        pattern = max(pattern, signed, unsigned - (1 << element.bits - 1))
    if element == F16:
        return float(np.uint16(pattern).view(np.float16))
    return float(np.uint32(pattern << 32 - element.bits).view(np.float32))


def _cuts(like: Matrix) -> tuple[bool, int, int]:
    """Whether a row of blocks is too tall for a tile, and the rows of a strip and of a tile."""
    values = like.block_rows * like.columns
    if like.block_rows > 1 and values > LARGEST_STRIP_VALUES:
        is_tall = values > LARGEST_TILE_VALUES
        tile_rows = like.rows_in(TILE_VALUES, 1 if is_tall else like.block_rows)
        return is_tall, like.rows_in(STRIP_VALUES), tile_rows
    strip_rows = like.rows_in(STRIP_VALUES, like.block_rows)
    return False, strip_rows, like.rows_in(TILE_VALUES, strip_rows)


def stack_capacity(matrix: Matrix, packing: Packing) -> int:
    """How many such matrices form one tile."""
    is_tall, _, tile_rows = _cuts(matrix)
    return tile_rows // matrix.rows if matrix.stacks(packing.row_bits(matrix.columns)) and not is_tall else 0


def encoder_for(
    matrix: Matrix, source: Element, scheme: Scheme, method: str, packing: Packing, *, signed: bool = False
) -> "Encoder":
    """This thread's encoder for such matrices. Layers repeat, so its buffers stay warm."""
    held: dict[object, Encoder] = _thread.__dict__.setdefault("encoders", {})
    key = (
        matrix.columns,
        matrix.block_rows,
        matrix.block_columns,
        source.name,
        scheme,
        method,
        packing,
        signed,
    )
    encoder = held.get(key)
    if encoder is None:
        if len(held) == MOST_ENCODERS:
            del held[next(iter(held))]
        encoder = held[key] = Encoder(matrix, source, scheme, method, packing, signed=signed)
    return encoder


class Encoder:
    """Encodes matrices that have the columns and blocks of `like`. Each thread needs its own.

    With `signed`, a block of symmetric integers whose peak is positive gets a negative scale.
    """

    def __init__(
        self,
        like: Matrix,
        source: Element,
        scheme: Scheme,
        method: str,
        packing: Packing,
        *,
        signed: bool = False,
    ) -> None:
        columns, block_rows, across = like.columns, like.block_rows, like.across
        self._is_tall, strip_rows, self._tile_rows = _cuts(like)
        strip_blocks = ceil_divide(strip_rows, block_rows) * across
        tile_blocks = ceil_divide(self._tile_rows, block_rows) * across
        block_bytes = (scheme.scale.bits + 16 * (not scheme.symmetric)) // 8
        tile_bytes = packing.size(self._tile_rows, columns) + tile_blocks * block_bytes
        tiles = 1 if self._is_tall else max(round(RUN_BYTES / tile_bytes), 1)
        self._run_rows, run_blocks = tiles * self._tile_rows, tiles * tile_blocks
        capacity = ceil_divide(strip_blocks, LANES) * LANES

        self._ratios = np.array(clipping_ratios(scheme, method), np.float32)
        candidates = len(self._ratios)
        self._sums = np.zeros((ERRORS + candidates, capacity), np.float32)
        self._steps = np.zeros(capacity, np.float32)
        self._proposals = np.zeros((3, MOST_CANDIDATES, capacity), np.float32)
        self._packed = aligned_empty(packing.size(self._run_rows, columns) + 1, np.uint8)
        self._scale_size = scheme.scale.bits // 8
        self._scales = np.empty(run_blocks * self._scale_size, np.uint8)
        self._zero_points = np.empty(0 if scheme.symmetric else run_blocks, np.int16)

        self._source = DenseTile(grid_of(source))
        self._row_bytes = columns * source.bits // 8
        self._strip = self._make_strip(like, strip_rows)
        arrays = (self._ratios, *self._sums[:ERRORS], self._steps, *self._proposals, self._sums[ERRORS])
        share = outlier_share(scheme, block_rows * like.block_columns)
        addresses = (one.ctypes.data for one in arrays)
        self._search = Search(Stage.ALL, candidates, capacity, signed, share, *addresses)
        self._target = QuantizedTile(
            grid_of(scheme.element),
            packing.stream(self._packed.ctypes.data, 0, columns),
            Blocks(block_rows, like.block_columns, across, 0),
            Scales(
                grid_of(scheme.scale),
                self._scales.ctypes.data,
                self._zero_points.ctypes.data,
                scheme.symmetric,
            ),
        )
        self._stream = self._target.codes
        self._records = tuple(map(ctypes.pointer, (self._source, self._target, self._strip, self._search)))
        self._kernel = kernel("encoding.encode", Variant.of(scheme.element, columns, like.block_columns))
        self._totals = Totals()
        self._count = 0
        self._held: Bytes | None = None
        self._held_rows = 0

    @property
    def stats(self) -> ErrorStats:
        """The errors of the current matrix so far."""
        return self._totals.stats(self._count)

    def encode(
        self, matrix: Matrix, read: Read, see: See, global_scale: float = 1.0, survey: Survey = ()
    ) -> Iterator[EncodedRows]:
        """Quantize `matrix` run by run. It must start at the top of a block, or come with its `survey`."""
        self._totals, self._count = Totals(), 0
        self._target.scales.global_scale = global_scale
        stream = self._stream
        stream.first_bit = 0
        is_whole = not (self._is_tall or survey)
        runs = self._runs(matrix, read, see) if is_whole else self._tall_runs(matrix, read, see, survey)
        for run in runs:
            self._count += run.rows * run.columns
            size, spare_bits = divmod(stream.first_bit + run.rows * stream.row_bits, 8)
            blocks = 0 if run.first_row else run.blocks
            codes = self._packed[: size + (spare_bits > 0 and run.stop == matrix.stop)]
            yield EncodedRows(codes, self._scales[: blocks * self._scale_size], self._zero_points[:blocks])
            # The next run completes the last byte.
            stream.first_bit = spare_bits
            if spare_bits:
                self._packed[0] = self._packed[size]
        self._held = None  # It may be part of a gathered band.

    def encode_stack(
        self, matrix: Matrix, count: int, source: Bytes, global_scale: float
    ) -> tuple[EncodedRows, list[ErrorStats]]:
        """Encode `count` matrices that lie one after the other in one call, with the errors of each."""
        if count * matrix.rows > self._tile_rows or self._is_tall:
            raise ValueError(f"{count} matrices do not fit in a tile")
        stack, totals = matrix._replace(rows=count * matrix.rows), (Totals * count)()
        self._target.scales.global_scale, self._stream.first_bit = global_scale, 0
        self._call(Stage.ALL, source, 0, stack.rows, totals, matrix.rows)
        codes = self._packed[: stack.rows * self._stream.row_bits // 8]
        scales = self._scales[: stack.blocks * self._scale_size]
        errors = ErrorStats.unpack(matrix.rows * matrix.columns, bytes(totals))
        return EncodedRows(codes, scales, self._zero_points[: stack.blocks]), errors

    def find_range(self, rows: Matrix, read: Read) -> Survey:
        """The first two measures of some rows of a tall block, which spans them."""
        self._sums.fill(0)
        for tile in rows.slices(self._tile_rows):
            self._pass(Stage.RANGES, tile, read)
        return tuple(self._sums[:ENERGY, 0].tolist())

    def try_rows(self, rows: Matrix, read: Read, global_scale: float, ends: Survey) -> NDArray[np.float32]:
        """The other measures of each of those rows, given the whole block's range: [measures, rows]."""
        self._target.scales.global_scale, self._sums[:ENERGY, 0], found = global_scale, ends, []
        for tile in rows.slices(self._tile_rows):
            self._pass(Stage.TRIALS, tile, read)
            found.append(self._measures[ENERGY:, : tile.rows].copy())
        return np.concatenate(found, axis=1)

    def _make_strip(self, like: Matrix, rows: int) -> Strip:
        row, across = np.divmod(np.arange(rows * like.across + 1, dtype=np.int64), like.across)
        keeps_rows = rows < like.block_rows and like.across == 1
        # Where a block is one row, a segment's measures are its block's.
        self._measures = self._sums
        if like.block_rows > 1:
            segments = self._tile_rows if keeps_rows else len(row)
            self._measures = np.zeros((len(self._sums), segments + LANES), np.float32)
        partials = aligned_empty((ERRORS + MOST_CANDIDATES) * LANES * LANES, np.float32)
        partials.fill(0)
        self._room = (
            aligned_empty(rows * like.columns, np.float32),
            aligned_empty(like.columns + LANES, np.uint16),
            row * like.columns + across * like.block_columns,
            row // min(like.block_rows, rows) * like.across + across,
            partials,
            self._measures,
        )
        return Strip(rows, *(one.ctypes.data for one in self._room), self._measures.shape[1], keeps_rows)

    def _runs(self, matrix: Matrix, read: Read, see: See) -> Iterator[Matrix]:
        # This loop is most of a run's Python, which threads cannot share, so it makes no records.
        height, columns = self._tile_rows, matrix.columns
        for run in matrix.slices(self._run_rows):
            for top in range(0, run.rows, height):
                bottom = min(top + height, run.rows)
                source = read(run.start + top * columns, run.start + bottom * columns)
                see(source)
                self._call(Stage.ALL, source, top, bottom, self._totals, bottom)
            yield run

    def _tall_runs(self, matrix: Matrix, read: Read, see: See, survey: Survey) -> Iterator[Matrix]:
        measuring = [Stage.RANGES, Stage.TRIALS] if len(self._ratios) > 1 else [Stage.RANGES]
        for block_row in matrix.slices(matrix.block_rows):
            self._sums.fill(0)
            self._sums[: len(survey), 0] = survey
            for stage in [Stage.CODES] if survey else [*measuring, Stage.CODES]:
                for tile in block_row.slices(self._tile_rows):
                    source = self._pass(stage, tile, read)
                    if stage == Stage.CODES:
                        see(source)
                        yield tile

    def _pass(self, stage: Stage, tile: Matrix, read: Read) -> Bytes:
        source = read(tile.start, tile.stop)
        self._call(stage, source, 0, tile.rows, self._totals, tile.rows)
        return source

    def _call(
        self, stage: Stage, source: Bytes, top: int, bottom: int, totals: Any, rows_per_total: int
    ) -> None:
        """`source` holds the run's rows from `top` up to `bottom`."""
        if source is not self._held or bottom - top != self._held_rows:
            require_size("a tile's bytes", (bottom - top) * self._row_bytes, source.nbytes)
            self._source.data, self._held, self._held_rows = source.ctypes.data, source, bottom - top
        self._search.stage = stage
        self._kernel(*self._records, top, bottom, totals, rows_per_total)

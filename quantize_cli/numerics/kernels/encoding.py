"""Source bytes to packed codes, scales and error sums, one strip of rows at a time."""

import numpy as np

from quantize_cli.numerics.kernels.bitstream import pack_row
from quantize_cli.numerics.kernels.fitting import keep_best, propose, store_scales
from quantize_cli.numerics.kernels.grids import code_range, nearest, nearest_magnitudes, to_round, widen
from quantize_cli.numerics.kernels.lanes import (
    LANES,
    Pointer,
    Record,
    bits_of,
    compiled,
    has_integer_codes,
    is_ragged,
    larger,
    largest,
    load,
    spread,
    store,
    view,
    where,
)
from quantize_cli.numerics.kernels.measuring import add_sums, extend_ranges, read_ranges, span, try_candidates
from quantize_cli.numerics.kernels.sums import LOUD, PLAIN, Gains, Sums, add_errors, add_to_totals
from quantize_cli.numerics.records import ERRORS, FAINT, Stage

ALL, RANGES, TRIALS, CODES = (int(stage) for stage in Stage)


@compiled
def writes_in_place(tile: Record) -> bool:
    """Whether lanes of codes can be stored in the stream, without packing the row afterwards."""
    return not is_ragged(tile) and tile.codes.bits == 8


@compiled
def round_row(strip: Record, row: int, tile: Record, search: Record, stream: Pointer, gains: Gains) -> Sums:
    element, across, start = tile.element, tile.blocks.across, row * tile.codes.columns
    # From 2^23 up, a float's low bits are the whole number that was added.
    offset, sign = np.float32((1 << 23) + (1 << (tile.codes.bits - 1))), 1 << (element.bits - 1)
    if writes_in_place(tile):
        offset += np.float32(tile.codes.flipped_bits)  # Adding a byte's top bit flips it.
    zeros = spread(0)
    sums = (zeros, zeros, zeros, zeros)
    for segment in range(row * across, (row + 1) * across):
        (at, stop), block = span(strip, segment), strip.owners[segment]
        step, inverse, zero_point = search.steps[block], search.inverses[block], search.zero_points[block]
        ends = code_range(element, zero_point)
        while at < stop:
            originals = load(strip.values, at, stop if is_ragged(tile) else at + LANES)
            values = to_round(originals, element)
            if has_integer_codes(element):
                rounded = nearest(values * inverse, ends, element)
                codes = bits_of(rounded + (spread(zero_point) + offset))
            else:
                rounded, codes = nearest_magnitudes(values * inverse, element)
                codes = where((originals < zeros) & (zeros < rounded), codes | sign, codes)
            sums = add_errors(sums, values, rounded * step, gains)
            if writes_in_place(tile):
                store(stream, at, at + LANES, codes)
            else:
                # The next block overwrites what this one writes past its end.
                store(view(strip.codes, np.uint16, at - start), 0, LANES, codes)
            at += LANES
    return sums


@compiled
def encode_row(strip: Record, top: int, row: int, tile: Record, search: Record, totals: Pointer) -> None:
    stream = view(tile.codes.data, np.uint8, top * tile.codes.columns if writes_in_place(tile) else 0)
    first = strip.owners[row * tile.blocks.across]
    peaks, stop = spread(0), first + tile.blocks.across
    for at in range(first, stop, LANES):
        peaks = larger(peaks, larger(load(search.highest, at, stop), 0 - load(search.lowest, at, stop)))
    # With the gains as constants, the usual branch is compiled without their multiplications.
    if largest(peaks) < FAINT:
        add_to_totals(round_row(strip, row, tile, search, stream, LOUD), peaks, LOUD, totals)
    else:
        add_to_totals(round_row(strip, row, tile, search, stream, PLAIN), peaks, PLAIN, totals)
    if not writes_in_place(tile):
        pack_row(strip.codes, tile.codes, top + row)


@compiled
def sweep(
    dense: Record,
    tile: Record,
    strip: Record,
    search: Record,
    stage: int,
    rows: tuple[int, int, int],
    totals: Pointer,
    rows_per_total: int,
) -> None:
    """Run a stage over some rows, which in any stage but ALL lie within one row of blocks.

    `rows` are the one at which `dense` starts, the first to sweep, and the one to stop at.
    """
    (origin, first, stop), blocks, columns = rows, tile.blocks, tile.codes.columns
    bottom = first
    while bottom < stop:
        top, bottom = bottom, min(bottom + strip.rows, stop)
        height, start = bottom - top, (top - origin) * columns
        count, segments = (height + blocks.rows - 1) // blocks.rows * blocks.across, height * blocks.across
        measures = view(strip.measures, np.float32, top - origin if strip.keeps_rows else 0)
        # A taller block has the same candidates in every strip.
        is_new = stage == ALL or top == first
        if is_new and stage <= RANGES and search.stage == ALL and blocks.rows > 1:
            for at in range((ERRORS + search.candidates) * search.capacity):
                search.lowest[at] = 0
        if stage <= RANGES:
            read_ranges(dense, start, strip, segments, measures)
            if blocks.rows > 1:
                extend_ranges(strip, segments, measures, search)
        else:
            widen(dense.data, start, height * columns, dense.element, strip.values)
        if stage == RANGES:
            continue
        if is_new:
            propose(search, count, tile.element, tile.scales)
        if stage != CODES and search.candidates > 1:
            try_candidates(strip, segments, tile.element, search, measures)
            if blocks.rows > 1:
                add_sums(strip, segments, measures, search)
        if stage == TRIALS:
            continue
        if is_new:
            keep_best(search, count, tile.scales.global_scale)
            store_scales(search, count, tile.scales, top // blocks.rows * blocks.across)
        for row in range(height):
            encode_row(strip, top, row, tile, search, view(totals, np.float64, (top + row) // rows_per_total))


def encode(
    source: Pointer,
    target: Pointer,
    strip_pointer: Pointer,
    search_pointer: Pointer,
    top: int,
    bottom: int,
    totals: Pointer,
    rows_per_total: int,
) -> None:
    """Run a stage over the target's rows from `top` up to `bottom`, which are all that `source` holds."""
    dense, tile, strip, search = source[0], target[0], strip_pointer[0], search_pointer[0]
    # A row of blocks that is taller than a strip is swept once for each stage.
    is_staged = search.stage == ALL and strip.rows < tile.blocks.rows
    first, stage = top, RANGES if is_staged else search.stage
    while first < bottom:
        stop = min(first + tile.blocks.rows, bottom) if is_staged else bottom
        sweep(dense, tile, strip, search, stage, (top, first, stop), totals, rows_per_total)
        if is_staged and stage != CODES:
            stage = TRIALS if stage == RANGES and search.candidates > 1 else CODES
        else:
            first, stage = stop, RANGES

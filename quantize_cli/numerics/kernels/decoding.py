"""Packed codes back to values, or straight into a product with a vector."""

import numpy as np

from quantize_cli.numerics.kernels.bitstream import unpack_run
from quantize_cli.numerics.kernels.grids import float_codes, float_values, nearest, widen
from quantize_cli.numerics.kernels.lanes import (
    LANES,
    Lanes,
    Pointer,
    Record,
    before,
    bits_of,
    compiled,
    from_bits,
    larger,
    largest,
    load,
    magnitude,
    span,
    spread,
    store,
    to_floats,
    total,
    view,
)


@compiled
def open_row(tile: Record, row: int, strip: Record) -> int:
    """Put a row's codes and its blocks' steps in `strip`, and return its first block."""
    stream, scales, across = tile.codes, tile.scales, tile.blocks.across
    unpack_run(stream, stream.first_bit + row * stream.row_bits, stream.columns, strip.codes)
    first = (tile.blocks.first_row + row) // tile.blocks.rows * across
    if scales.element.bits > 8:
        widen(scales.data, first, across, scales.element, strip.values)
    for at in range(0, across, LANES):
        if scales.element.bits > 8:
            stored = load(strip.values, at, at + LANES)
        else:
            codes = load(scales.data, first + at, first + across)
            if scales.element.mantissa_bits == 0:
                stored = larger(from_bits(codes << 23), scales.element.smallest)
            else:
                stored = float_values(codes, scales.element)
        store(strip.values, at, at + LANES, stored / scales.global_scale)
    return first  # type: ignore[no-any-return]


@compiled
def code_of_zero(tile: Record, block: int) -> np.float32:
    zero_point = 0 if tile.scales.symmetric else tile.scales.zero_points[block]
    return np.float32(zero_point + (1 << (tile.codes.bits - 1)))


@compiled
def in_steps(codes: Lanes, zero: np.float32, element: Record) -> Lanes:
    return to_floats(codes) - zero if element.mantissa_bits < 0 else float_values(codes, element)


def decode(source: Pointer, target: Pointer, strip_pointer: Pointer, peak: Pointer) -> None:
    """Rebuild a tile, rounding once to the target's element. `peak` gets the largest magnitude, or NaN."""
    tile, dense, strip = source[0], target[0], strip_pointer[0]
    columns, width, output = tile.codes.columns, tile.blocks.columns, dense.element
    peaks, poison = spread(0), spread(0)
    for row in range(tile.codes.rows):
        first = open_row(tile, row, strip)
        data = view(dense.data, np.uint8, row * columns * output.bits // 8)
        for block in range(tile.blocks.across):
            start, stop = span(block, width, columns)
            step, zero = strip.values[block], code_of_zero(tile, first + block)
            for at in range(start, stop, LANES):
                values = in_steps(load(strip.codes, at, at + LANES), zero, tile.element) * step
                values = before(at, stop, values)
                peaks, poison = larger(peaks, magnitude(values)), poison + values * 0
                if output.bits == 32:
                    store(view(data, np.float32, 0), at, stop, values)
                    continue
                if output.mantissa_bits == 7:
                    bits = bits_of(values)
                    codes = (bits + ((bits >> 16) & 1) + 0x7FFF) >> 16
                else:
                    rounded = nearest(magnitude(values), np.float32(0), output.largest, output)
                    codes = float_codes(rounded, output) | ((bits_of(values) >> 31) << 15)
                store(view(data, np.uint16, 0), at, stop, codes)
    peak[0] = largest(peaks) + total(poison)


def multiply(
    source: Pointer, vectors: Pointer, stride: int, strip_pointer: Pointer, products: Pointer
) -> None:
    """Each row's dot product with its vector. With a `stride` of zero, all rows share one."""
    tile, strip = source[0], strip_pointer[0]
    columns, width = tile.codes.columns, tile.blocks.columns
    for row in range(tile.codes.rows):
        first = open_row(tile, row, strip)
        row_sum, vector = spread(0), view(vectors, np.float32, row * stride)
        for block in range(tile.blocks.across):
            start, stop = span(block, width, columns)
            zero = code_of_zero(tile, first + block)
            block_sum = spread(0)
            for at in range(start, stop, LANES):
                block_sum += in_steps(load(strip.codes, at, stop), zero, tile.element) * load(
                    vector, at, stop
                )
            row_sum += block_sum * strip.values[block]
        products[row] = total(row_sum)

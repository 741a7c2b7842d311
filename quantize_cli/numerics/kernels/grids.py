"""Rounding to a number grid, and the bit patterns of its numbers."""

import numpy as np

from quantize_cli.numerics.kernels.lanes import (
    LANES,
    Lanes,
    Pointer,
    Record,
    bits_of,
    compiled,
    from_bits,
    has_integer_codes,
    larger,
    load,
    magnitude,
    rint,
    smaller,
    spread,
    store,
    view,
    where,
)

EXPONENT_MASK = 0x7F800000
EXPONENT_UNIT = 1 << 23


@compiled
def code_range(grid: Record, zero_point: np.float32) -> tuple[Lanes, Lanes]:
    """The ends of the grid of the codes, in steps from zero."""
    if has_integer_codes(grid):
        return spread(grid.smallest - zero_point), spread(grid.largest - zero_point)
    return spread(grid.smallest), spread(grid.largest)


@compiled
def nearest(values: Lanes, low: Lanes, high: Lanes, grid: Record) -> Lanes:
    """The nearest numbers between `low` and `high` on the grid of the codes."""
    values = smaller(larger(values, low), high)
    return rint(values) if has_integer_codes(grid) else nearest_floats(values, grid)


@compiled
def nearest_floats(values: Lanes, grid: Record) -> Lanes:
    # Floats near the rounder are as far apart as the grid's, so adding it rounds half to even.
    binade = larger(from_bits(bits_of(values) & EXPONENT_MASK), grid.smallest_normal)
    rounder = binade * ((3 << 22) >> grid.mantissa_bits)
    return (values + rounder) - rounder


@compiled
def magnitude_codes(magnitudes: Lanes, grid: Record) -> Lanes:
    """The bit patterns of a float grid's numbers, without the sign. Surplus mantissa bits are cut."""
    subnormal = bits_of(magnitudes + grid.smallest_normal)
    aligned = where(magnitudes < grid.smallest_normal, subnormal, bits_of(magnitudes) + EXPONENT_UNIT)
    return (aligned - bits_of(spread(grid.smallest_normal))) >> (23 - grid.mantissa_bits)


@compiled
def code_magnitudes(codes: Lanes, grid: Record) -> Lanes:
    aligned = (codes << (23 - grid.mantissa_bits)) + bits_of(spread(grid.smallest_normal))
    normal = from_bits(aligned - EXPONENT_UNIT)
    return where(normal < grid.smallest_normal, from_bits(aligned) - grid.smallest_normal, normal)


@compiled
def float_codes(values: Lanes, grid: Record) -> Lanes:
    return magnitude_codes(magnitude(values), grid) | ((bits_of(values) >> 31) << (grid.bits - 1))


@compiled
def float_values(codes: Lanes, grid: Record) -> Lanes:
    """What a float grid's bit patterns stand for."""
    magnitudes = code_magnitudes(codes & ((1 << (grid.bits - 1)) - 1), grid)
    # Past the largest number lies NaN, but for a pattern without mantissa bits, which is infinity.
    beyond = from_bits(bits_of(magnitudes) | EXPONENT_MASK)
    magnitudes = where(grid.largest < magnitudes, beyond, magnitudes)
    return from_bits(bits_of(magnitudes) | ((codes >> (grid.bits - 1)) << 31))


@compiled
def widen(data: Pointer, first: int, count: int, grid: Record, values: Pointer) -> None:
    """Copy `count` weights, from item `first` on, to `values` as F32."""
    start = first * grid.bits // 8
    if grid.bits == 32:
        for at in range(0, count, LANES):
            store(values, at, count, load(view(data, np.float32, start), at, count))
    elif grid.mantissa_bits == 7:
        for at in range(0, count, LANES):
            store(values, at, count, from_bits(load(view(data, np.uint16, start), at, count) << 16))
    else:
        for at in range(0, count, LANES):
            store(values, at, count, float_values(load(view(data, np.uint16, start), at, count), grid))

"""Carry codes from one scheme to another that holds them all, without rounding a value again."""

from collections.abc import Iterator
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from quantize_cli.errors import InvalidValueError
from quantize_cli.numerics.blocks import Block, Shape, ceil_divide
from quantize_cli.numerics.comparison import Comparer
from quantize_cli.numerics.decoder import Decoder
from quantize_cli.numerics.elements import BF16, E8M0, F16, F32, Element
from quantize_cli.numerics.encoder import EncodedRows
from quantize_cli.numerics.error_stats import ErrorStats
from quantize_cli.numerics.packing import Bytes, Packing, pack, unpack
from quantize_cli.numerics.records import aligned_empty
from quantize_cli.numerics.schemes import Scheme
from quantize_cli.numerics.tiling import TILE_VALUES, Matrix, See, covering, matrices

_WIDENED = {(F16, F32), (BF16, F32), (E8M0, F32), (E8M0, BF16)}
_ROUNDED = {(F32, BF16), (F16, BF16)}
"""BF16 has the range for any scale, which F16 has not."""


@lru_cache(maxsize=1024)
def holds_codes_of(target: Scheme, source: Scheme, shape: Shape) -> bool:
    """Whether `target` has every code and zero point of `source`, and a scale wherever that has one."""
    if not (source.is_plain and target.is_plain):
        return False
    old, new = source.element, target.element
    has_codes = new.bits >= old.bits if new.is_integer and old.is_integer else new == old
    # Past 8 bits, a rounded scale would cost more than a step.
    has_scales = holds_exactly(target.scale, source.scale) or (
        (source.scale, target.scale) in _ROUNDED and new.bits <= 8
    )
    has_zero_points = source.symmetric or not target.symmetric
    return has_codes and has_scales and has_zero_points and _subdivides(target.block, source.block, shape)


def holds_exactly(target: Element, source: Element) -> bool:
    """Whether every scale of the type `source` is one of the type `target`."""
    return source == target or (source, target) in _WIDENED


def _subdivides(new: Block, old: Block, shape: Shape) -> bool:
    if new.flattened or old.flattened or len(shape) < 2:
        return new == old
    if new.row_axis(shape) != old.row_axis(shape):
        return False
    sizes = old.matrix_shape(shape)
    sides = zip(sizes, old.extent(*sizes), new.extent(*sizes), strict=True)
    return all(old_side == size or old_side % new_side == 0 for size, old_side, new_side in sides)


def has_negative_scales(source: Decoder, shape: Shape, start: int, stop: int) -> bool:
    """Whether any lies over the integer codes from position `start` up to `stop`."""
    size = source.scheme.scale.bits // 8
    for tile in covering(matrices(shape, source.scheme.block), start, stop):
        scales = source.scales(tile.first_block * size, (tile.first_block + tile.blocks) * size)
        if scales.view(f"<i{size}").min() < 0:
            return True
    return False


def move_codes(
    source: Decoder, shape: Shape, matrix: Matrix, scheme: Scheme, packing: Packing, see: See
) -> Iterator[tuple[EncodedRows, ErrorStats]]:
    """What an `Encoder` would yield for `matrix`, with the errors so far.

    The errors are measured on the new bytes, so a claim that nothing was lost rests on them.
    """
    whole, comparer = matrices(shape, source.scheme.block), Comparer(matrix, F32, F32)
    rows = min(matrix.rows_in(TILE_VALUES, 8), matrix.rows)  # Eight rows always fill whole bytes.
    before, after = (aligned_empty(4 * rows * matrix.columns, np.uint8) for _ in range(2))
    for tile in matrix.slices(rows):
        (old,) = covering(whole, tile.start, tile.stop)
        values, rebuilt = (side[: 4 * (tile.stop - tile.start)] for side in (before, after))
        source.decode(old, F32, values)
        see(values)
        codes, scales, zero_points = _codes(source, old, packing), *_parameters(source, old, tile, scheme)
        _decoder(scheme, packing, source.global_scale, codes, scales, zero_points).decode(tile, F32, rebuilt)
        comparer.add(tile, values, rebuilt)
        # An earlier tile has stored the scales of the blocks that it began.
        begun = tile.across if tile.first_row else 0
        fresh = scales[begun * scheme.scale.bits // 8 :], zero_points[begun:]
        yield EncodedRows(codes, *fresh), comparer.stats[0]


def _decoder(
    scheme: Scheme,
    packing: Packing,
    global_scale: float,
    codes: Bytes,
    scales: Bytes,
    zeros: NDArray[np.int16],
) -> Decoder:
    """The decoder of just one tile."""
    return Decoder(scheme, packing, global_scale, lambda *_: codes, lambda *_: scales, lambda *_: zeros)


def _codes(source: Decoder, tile: Matrix, packing: Packing) -> Bytes:
    old, element = source.packing, source.scheme.element
    first = old.first_bit(tile.start, tile.columns) // 8
    data = source.codes(first, first + old.size(tile.rows, tile.columns))
    layouts = {(each.bits, each.row_bits(tile.columns), each.twos_complement) for each in (old, packing)}
    if len(layouts) == 1 and old.bits == element.bits:
        return data
    codes = unpack(data, tile.rows, tile.columns, old)
    if element.is_integer:
        codes -= np.uint16(1 << old.bits - 1)
        _require_in_range(codes.view(np.int16), element, "code")
        codes += np.uint16(1 << packing.bits - 1)
    return pack(codes, packing)


def _parameters(source: Decoder, old: Matrix, new: Matrix, scheme: Scheme) -> tuple[Bytes, NDArray[np.int16]]:
    """The scales and zero points of the blocks that `new` touches, each from the block that holds it."""
    down = ceil_divide(new.first_row + new.rows, new.block_rows)
    tops = np.maximum(np.arange(down) * new.block_rows - new.first_row, 0)
    rows = (old.first_row + tops) // old.block_rows
    columns = np.arange(new.across) * new.block_columns // old.block_columns
    holders = (rows[:, None] * old.across + columns).ravel()
    first, stop, size = old.first_block, old.first_block + old.blocks, source.scheme.scale.bits // 8
    patterns = source.scales(first * size, stop * size).view(f"<u{size}")[holders]
    if source.scheme.symmetric:
        zero_points = np.zeros(0 if scheme.symmetric else holders.size, np.int16)
    else:
        zero_points = source.zero_points(first, stop)[holders]
        _require_in_range(zero_points, source.scheme.element, "zero point")
    return _converted(patterns, source.scheme.scale, scheme.scale), zero_points


def _converted(patterns: NDArray[np.unsignedinteger], old: Element, new: Element) -> Bytes:
    """Scales in another type, rounded half to even if need be. Any that is not finite stays so."""
    if old == new:
        return patterns.view(np.uint8)
    wide = patterns.astype(np.uint32)
    if old == F16:
        wide = patterns.view(np.float16).astype(np.float32).view(np.uint32)
    elif old == BF16:
        wide <<= 16
    elif old == E8M0:
        wide = np.maximum(wide << 23, 1 << 22)  # Its smallest value is subnormal in F32.
    if new == BF16:
        rounded = (wide + ((wide >> 16) & 1) + 0x7FFF) >> 16
        return np.where(np.isnan(wide.view(np.float32)), 0x7FC0, rounded).astype(np.uint16).view(np.uint8)
    return wide.view(np.uint8)


def _require_in_range(numbers: NDArray[np.int16], element: Element, what: str) -> None:
    """Unpacked integers can hold more than their element does, and would spill into their neighbours."""
    for extreme in (numbers.min(), numbers.max()):
        if not element.smallest <= extreme <= element.largest:
            raise InvalidValueError(f"it stores the {what} {extreme}, which {element} does not have")

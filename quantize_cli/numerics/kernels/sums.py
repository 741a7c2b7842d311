"""Error sums. Quantizing and comparing share them, so both report the same figures."""

import numpy as np

from quantize_cli.numerics.kernels.grids import widen
from quantize_cli.numerics.kernels.lanes import (
    LANES,
    Lanes,
    Pointer,
    compiled,
    is_ragged,
    larger,
    largest,
    load,
    magnitude,
    spread,
    total,
    view,
)

Sums = tuple[Lanes, Lanes, Lanes, Lanes]


@compiled
def add_errors(sums: Sums, originals: Lanes, rebuilt: Lanes) -> Sums:
    signal, squared, absolute, worst = sums
    errors = magnitude(originals - rebuilt)
    return signal + originals * originals, squared + errors * errors, absolute + errors, larger(worst, errors)


@compiled
def add_to_totals(sums: Sums, peaks: Lanes, fields: Pointer) -> None:
    """Move a row's F32 sums to the F64 fields of a `Totals`."""
    fields[0] += total(sums[0])
    fields[1] += total(sums[1])
    fields[2] += total(sums[2])
    fields[3] = max(fields[3], largest(sums[3]))
    fields[4] = max(fields[4], largest(peaks))


def compare(
    original: Pointer,
    rebuilt: Pointer,
    rows: int,
    columns: int,
    block_pointer: Pointer,
    block_peaks: Pointer,
    scratch: Pointer,
    totals: Pointer,
    rows_per_total: int,
) -> None:
    """Add the errors of `rebuilt` to `totals`, and the originals' maxima to `block_peaks`."""
    dense, other, blocks, zeros = original[0], rebuilt[0], block_pointer[0], spread(0)
    rebuilt_row = view(scratch, np.float32, columns)
    for row in range(rows):
        widen(dense.data, row * columns, columns, dense.element, scratch)
        widen(other.data, row * columns, columns, other.element, rebuilt_row)
        first = (blocks.first_row + row) // blocks.rows * blocks.across
        sums, row_peaks = (zeros, zeros, zeros, zeros), zeros
        stop = 0
        for block in range(blocks.across):
            at, stop, peaks = stop, min(stop + blocks.columns, columns), zeros
            while at < stop:
                end = stop if is_ragged(blocks) else at + LANES
                originals = load(scratch, at, end)
                sums = add_errors(sums, originals, load(rebuilt_row, at, end))
                peaks = larger(peaks, magnitude(originals))
                at += LANES
            block_peaks[first + block] = max(block_peaks[first + block], largest(peaks))
            row_peaks = larger(row_peaks, peaks)
        add_to_totals(sums, row_peaks, view(totals, np.float64, row // rows_per_total))

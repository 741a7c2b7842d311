"""GPTQ's loop over one run of columns, a strip of rows at a time. See `calibration/methods/columns.py`."""

import numpy as np

from quantize_cli.numerics.kernels.grids import nearest_floats
from quantize_cli.numerics.kernels.lanes import (
    LANES,
    Lanes,
    Pointer,
    Record,
    compiled,
    larger,
    load,
    load_whole,
    magnitude,
    multiply_add,
    rint,
    smaller,
    spread,
    store,
    store_whole,
    view,
    where,
)
from quantize_cli.numerics.records import FEEDBACK_ROWS


@compiled
def _nearest(exact: Lanes, levels: Record) -> Lanes:
    if levels.table_size:
        level = spread(levels.table[0])
        for above in range(1, levels.table_size):
            middle = (levels.table[above - 1] + levels.table[above]) * np.float32(0.5)
            level = where(exact < middle, level, spread(levels.table[above]))
        return level
    exact = smaller(larger(exact, levels.element.smallest), levels.element.largest)
    return nearest_floats(exact, levels.element) if levels.is_float else rint(exact)


@compiled
def _take_up_errors(run: Record, column: int, errors: Pointer, taken: Pointer) -> None:
    """Sum the feedback of the finished columns. Four sums at once hide each addition's latency."""
    first = second = third = fourth = spread(0)
    for finished in range(run.columns - 1, column, -1):
        share, at = spread(run.feedback[column * run.columns + finished]), finished * FEEDBACK_ROWS
        first = multiply_add(load_whole(errors, at), share, first)
        second = multiply_add(load_whole(errors, at + LANES), share, second)
        third = multiply_add(load_whole(errors, at + 2 * LANES), share, third)
        fourth = multiply_add(load_whole(errors, at + 3 * LANES), share, fourth)
    store_whole(taken, 0, first)
    store_whole(taken, LANES, second)
    store_whole(taken, 2 * LANES, third)
    store_whole(taken, 3 * LANES, fourth)


@compiled
def _copy_strip(run: Record, matrix: Pointer, top: int, strip: Pointer) -> None:
    for column in range(run.columns):
        for lane in range(0, FEEDBACK_ROWS, LANES):
            lanes = load(view(matrix, np.float32, column * run.rows), top + lane, run.rows)
            store_whole(strip, column * FEEDBACK_ROWS + lane, lanes)


def round_run(runs: Pointer, level_sets: Pointer, room: Pointer) -> None:
    """`room` holds `3 × (columns + 1)` strips."""
    run, levels, size = runs[0], level_sets[0], runs[0].columns * FEEDBACK_ROWS
    values, moves, errors = room, view(room, np.float32, size), view(room, np.float32, 2 * size)
    taken = view(room, np.float32, 3 * size)
    losses, least = view(taken, np.float32, FEEDBACK_ROWS), view(taken, np.float32, 2 * FEEDBACK_ROWS)
    for top in range(0, run.rows, FEEDBACK_ROWS):
        _copy_strip(run, run.values, top, values)
        _copy_strip(run, run.moves, top, moves)
        for candidate in range(run.candidates):
            minima = view(run.minima, np.float32, candidate * run.rows)
            for lane in range(0, FEEDBACK_ROWS, LANES):
                store_whole(losses, lane, spread(0))
            for column in range(run.columns - 1, -1, -1):
                _take_up_errors(run, column, errors, taken)
                steps = view(run.steps, np.float32, column * run.step_stride + candidate * run.rows)
                for lane in range(0, FEEDBACK_ROWS, LANES):
                    at, step = column * FEEDBACK_ROWS + lane, load(steps, top + lane, run.rows)
                    value = load_whole(values, at) + load(minima, top + lane, run.rows)
                    exact = value + load_whole(moves, at) + load_whole(taken, lane)
                    rounded = _nearest(where(spread(0) < magnitude(step), exact / step, step), levels) * step
                    store_whole(errors, at, value - rounded)
                    miss = exact - rounded
                    store_whole(losses, lane, load_whole(losses, lane) + miss * miss * run.costs[column])
            for lane in range(0, FEEDBACK_ROWS, LANES):
                loss, row = load_whole(losses, lane), top + lane
                before = load_whole(least, lane) if candidate else spread(np.inf)
                store_whole(least, lane, smaller(loss, before))
                best = where(loss < before, spread(candidate), load(run.best, row, run.rows))
                store(run.best, row, run.rows, best)
                for column in range(run.columns):
                    kept, own = view(run.errors, np.float32, column * run.rows), column * FEEDBACK_ROWS + lane
                    store(
                        kept,
                        row,
                        run.rows,
                        where(loss < before, load_whole(errors, own), load(kept, row, run.rows)),
                    )

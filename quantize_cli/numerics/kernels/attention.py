"""Scaled dot-product attention in F32, for four queries at a time. See `calibration/model/attention.py`."""

import numpy as np

from quantize_cli.numerics.kernels.decoding import put
from quantize_cli.numerics.kernels.instructions import claim, prefetch
from quantize_cli.numerics.kernels.lanes import (
    LANES,
    Lanes,
    Pointer,
    Record,
    before,
    compiled,
    from_bits,
    larger,
    largest,
    load_whole,
    multiply_add,
    rint,
    spread,
    store_whole,
    to_integers,
    total,
    total_of_each,
    view,
)
from quantize_cli.numerics.records import CACHE_LINE_BYTES, QUERIES_AT_ONCE

LOG2_E = 1.4426950408889634
EXP2_SERIES = (0.0013267, 0.00967551, 0.05550743, 0.24022121, 0.69314695, 1.00000007)
"""A least-squares fit of 2^x within half of zero, as close as F32 can tell. The highest power is first."""
TOKENS_AHEAD = 32
SQUARE = LANES * LANES


@compiled
def _take(heads: Record, at: int) -> Lanes:
    if heads.tile.element.bits == 32:
        return load_whole(view(heads.tile.data, np.float32, 0), at)
    return from_bits(load_whole(view(heads.tile.data, np.uint16, 0), at) << 16)


@compiled
def _fetch_ahead(heads: Record, start: int) -> None:
    """For one token, keys and values come from memory, in runs too short for the CPU to foresee."""
    size = heads.tile.element.bits >> 3
    for at in range(0, heads.width * size, CACHE_LINE_BYTES):
        prefetch(heads.tile.data, (start + TOKENS_AHEAD * heads.token_stride) * size + at)


@compiled
def _exp2(powers: Lanes) -> Lanes:
    powers = larger(-100, powers)
    whole, series = rint(powers), spread(EXP2_SERIES[0])
    for power in range(1, len(EXP2_SERIES)):
        series = multiply_add(series, powers - whole, spread(EXP2_SERIES[power]))
    return series * from_bits((to_integers(whole) + 127) << 23)


@compiled
def _score(
    keys: Record, start: int, count: int, is_cold: bool, queries: Pointer, partials: Pointer, scores: Pointer
) -> None:
    """The dot products of four queries with `count` keys. Each run of keys has a run for each query."""
    for first in range(0, count, LANES):
        for key in range(first, min(first + LANES, count)):
            a = b = c = d = spread(0)
            if is_cold:
                _fetch_ahead(keys, start + key * keys.token_stride)
            for at in range(0, keys.width, LANES):
                lanes, own = _take(keys, start + key * keys.token_stride + at), QUERIES_AT_ONCE * at
                a = multiply_add(lanes, load_whole(queries, own), a)
                b = multiply_add(lanes, load_whole(queries, own + LANES), b)
                c = multiply_add(lanes, load_whole(queries, own + 2 * LANES), c)
                d = multiply_add(lanes, load_whole(queries, own + 3 * LANES), d)
            slot = (key - first) * LANES
            store_whole(partials, slot, a)
            store_whole(partials, slot + SQUARE, b)
            store_whole(partials, slot + 2 * SQUARE, c)
            store_whole(partials, slot + 3 * SQUARE, d)
        for query in range(QUERIES_AT_ONCE):
            folded = total_of_each(view(partials, np.float32, query * SQUARE))
            store_whole(scores, QUERIES_AT_ONCE * first + query * LANES, folded)


@compiled
def _softmax(scores: Pointer, seen: int, count: int) -> float:
    """Turn one query's first `seen` scores into weights, and the rest into zeros. It gives their sum."""
    peaks, sums, whole = spread(scores[0]), spread(0), seen & -LANES
    for first in range(0, whole, LANES):
        peaks = larger(peaks, load_whole(scores, QUERIES_AT_ONCE * first))
    peak = largest(peaks)
    for lane in range(seen - whole):
        peak = max(peak, scores[QUERIES_AT_ONCE * whole + lane])
    for first in range(0, count, LANES):
        weights = before(seen - first, _exp2(load_whole(scores, QUERIES_AT_ONCE * first) - peak))
        store_whole(scores, QUERIES_AT_ONCE * first, weights)
        sums += weights
    return total(sums)  # type: ignore[no-any-return]


@compiled
def _mix(values: Record, start: int, count: int, is_cold: bool, weights: Pointer, mixed: Pointer) -> None:
    """Sum `count` values under the weights of four queries, sixteen values at a time."""
    for at in range(0, QUERIES_AT_ONCE * values.width, LANES):
        store_whole(mixed, at, spread(0))
    for first in range(0, count, LANES):
        run = view(weights, np.float32, QUERIES_AT_ONCE * first)
        for key in range(first, first + LANES * is_cold):
            _fetch_ahead(values, start + key * values.token_stride)
        for at in range(0, values.width, LANES):
            own = view(mixed, np.float32, QUERIES_AT_ONCE * at)
            a, b, c, d = (
                load_whole(own, 0),
                load_whole(own, LANES),
                load_whole(own, 2 * LANES),
                load_whole(own, 3 * LANES),
            )
            for key in range(min(LANES, count - first)):
                lanes = _take(values, start + (first + key) * values.token_stride + at)
                a = multiply_add(lanes, spread(run[key]), a)
                b = multiply_add(lanes, spread(run[key + LANES]), b)
                c = multiply_add(lanes, spread(run[key + 2 * LANES]), c)
                d = multiply_add(lanes, spread(run[key + 3 * LANES]), d)
            store_whole(own, 0, a)
            store_whole(own, LANES, b)
            store_whole(own, 2 * LANES, c)
            store_whole(own, 3 * LANES, d)


@compiled
def _place(heads: Record, sample: int, head: int, token: int) -> int:
    return sample * heads.sample_stride + head * heads.head_stride + token * heads.token_stride  # type: ignore[no-any-return]


@compiled
def _attend_head(task: Record, sample: int, head: int, room: Pointer) -> None:
    """Attend for all the queries that share one head of keys."""
    query, key, value, output = task.query, task.key, task.value, task.output
    sums, partials = room, view(room, np.float32, LANES)
    queries = view(partials, np.float32, QUERIES_AT_ONCE * SQUARE)
    mixed = view(queries, np.float32, QUERIES_AT_ONCE * query.width)
    scores = view(mixed, np.float32, QUERIES_AT_ONCE * value.width)
    group, scale = query.heads // key.heads, task.scale * LOG2_E
    rows = query.tokens * group
    for top in range(0, rows, QUERIES_AT_ONCE):
        height = min(QUERIES_AT_ONCE, rows - top)
        count = (top + height - 1) // group + 1 if task.is_causal else key.tokens
        for own in range(height):
            start = _place(query, sample, head * group + (top + own) % group, (top + own) // group)
            for at in range(0, query.width, LANES):
                store_whole(queries, QUERIES_AT_ONCE * at + own * LANES, _take(query, start + at) * scale)
        _score(key, _place(key, sample, head, 0), count, top == 0, queries, partials, scores)
        for own in range(height):
            seen = (top + own) // group + 1 if task.is_causal else count
            sums[own] = _softmax(view(scores, np.float32, own * LANES), seen, count)
        _mix(value, _place(value, sample, head, 0), count, top == 0, scores, mixed)
        for own in range(height):
            start = _place(output, sample, head * group + (top + own) % group, (top + own) // group)
            for at in range(0, value.width, LANES):
                lanes = load_whole(mixed, QUERIES_AT_ONCE * at + own * LANES) / sums[own]
                put(output.tile, start + at, start + at + LANES, lanes, to_integers(spread(0)))


def attend(attention: Pointer) -> None:
    """Many threads may call this at once. Each claims a room, and then heads until none is left."""
    task = attention[0]
    room = view(task.rooms, np.float32, claim(task.claims) * task.room_size)
    heads_taken = view(task.claims, np.int64, 1)
    number = claim(heads_taken)
    while number < task.samples * task.key.heads:
        _attend_head(task, number // task.key.heads, number % task.key.heads, room)
        number = claim(heads_taken)

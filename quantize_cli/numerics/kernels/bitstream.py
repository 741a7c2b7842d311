"""Codes to and from a stream of bits, lowest bit first. Four and eight bits have vector paths."""

import numpy as np

from quantize_cli.numerics.kernels.lanes import LANES, Pointer, Record, compiled, load, store, view

ONE = np.uint64(1)


@compiled
def pack_row(codes: Pointer, stream: Record, row: int) -> None:
    """Append a row to the stream. The rest of its last byte, and its padding, become zero."""
    count, bit = stream.columns, stream.first_bit + row * stream.row_bits
    data = view(stream.data, np.uint8, bit >> 3)
    if stream.bits == 8:
        for at in range(0, count, LANES):
            store(data, at, count, load(codes, at, count) ^ stream.flipped_bits)
    elif stream.bits == 4 and (bit & 7) == 0 and (count & 1) == 0:
        for at in range(0, count >> 1, LANES):
            pairs = load(view(codes, np.int32, 0), at, count >> 1)
            store(data, at, count >> 1, pairs | (pairs >> 12))
    else:
        width, held = np.uint64(stream.bits), np.uint64(bit & 7)
        pending = data[0] & ((ONE << held) - ONE)
        written = 0
        for at in range(0, count - 1, 2):
            pending |= (codes[at] | (codes[at + 1] << width)) << held
            held += width + width
            if held >= np.uint64(32):
                view(data, np.uint32, written)[0] = pending
                pending, held, written = pending >> np.uint64(32), held - np.uint64(32), written + 4
        if count & 1:
            pending, held = pending | (codes[count - 1] << held), held + width
        for byte in range((np.int64(held) + 7) >> 3):
            data[written + byte] = pending >> np.uint64(8 * byte)
    for byte in range((bit + count * stream.bits + 7) >> 3, (bit + stream.row_bits) >> 3):
        stream.data[byte] = 0


@compiled
def unpack_row(stream: Record, row: int, codes: Pointer) -> None:
    count, bit = stream.columns, stream.first_bit + row * stream.row_bits
    data = view(stream.data, np.uint8, bit >> 3)
    if stream.bits == 8:
        for at in range(0, count, LANES):
            store(codes, at, count, load(data, at, count) ^ stream.flipped_bits)
    elif stream.bits == 4 and (bit & 7) == 0 and (count & 1) == 0:
        for at in range(0, count >> 1, LANES):
            pairs = load(data, at, count >> 1)
            store(view(codes, np.int32, 0), at, count >> 1, (pairs | (pairs << 12)) & 0x000F000F)
    else:
        bit, mask = bit & 7, (1 << stream.bits) - 1
        # Whole words are read only where they cannot reach past the end of the stream.
        by_words = max(count - 32, 0) & ~1
        for at in range(0, by_words, 2):
            word = view(data, np.int64, bit >> 3)[0] >> (bit & 7)
            codes[at], codes[at + 1] = word & mask, (word >> stream.bits) & mask
            bit += 2 * stream.bits
        for at in range(by_words, count):
            word = 0
            for byte in range(((bit & 7) + stream.bits + 7) >> 3):
                word |= np.int64(data[(bit >> 3) + byte]) << (8 * byte)
            codes[at] = (word >> (bit & 7)) & mask
            bit += stream.bits


def pack(codes: Pointer, stream: Pointer) -> None:
    for row in range(stream[0].rows):
        pack_row(view(codes, np.uint16, row * stream[0].columns), stream[0], row)


def unpack(stream: Pointer, codes: Pointer) -> None:
    for row in range(stream[0].rows):
        unpack_row(stream[0], row, view(codes, np.uint16, row * stream[0].columns))

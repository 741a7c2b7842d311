"""Turn the codes and scales of a plain scheme of 4 bits into ggml's blocks."""

import numpy as np

from quantize_cli.numerics.encoder import EncodedRows
from quantize_cli.numerics.packing import Bytes


def as_blocks(tile: EncodedRows) -> Bytes:
    """Each scale before its 32 codes. A byte of the tile holds neighbours, and one of ggml's two 16 apart."""
    halves = tile.codes.view("<u8").reshape(-1, 2).T.copy().view(np.uint8)
    first, second = halves.astype("<u2")
    codes = (first | first << 4) & 0x0F0F | (second << 4 | second << 8) & 0xF0F0
    rows = codes.view(np.uint8).reshape(-1, 16)
    return np.hstack([tile.scales.reshape(len(rows), -1), rows]).reshape(-1)

"""Words and figures as people read them."""

import os
from collections.abc import Sequence
from typing import TextIO

STYLES = {"bold": 1, "red": 31, "green": 32, "yellow": 33}
SIZE_UNITS = ("kB", "MB", "GB", "TB", "PB")


def is_terminal(stream: TextIO) -> bool:
    return stream.isatty() and os.environ.get("TERM") != "dumb"


def paint(text: str, style: str | None, stream: TextIO) -> str:
    if style is None or not is_terminal(stream) or os.environ.get("NO_COLOR"):
        return text
    return f"\x1b[{STYLES[style]}m{text}\x1b[0m"


def size(count: int) -> str:
    """Bytes in the decimal units of the hub and of `--max-shard-size`, to three figures."""
    if count < 1000:
        return f"{count} B"
    power = min((len(f"{float(f'{count:.3g}'):.0f}") - 1) // 3, len(SIZE_UNITS))
    return f"{count / 1000**power:#.3g}".rstrip(".") + " " + SIZE_UNITS[power - 1]


def shape(dimensions: Sequence[int]) -> str:
    return "x".join(map(str, dimensions)) or "scalar"

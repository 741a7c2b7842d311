"""Words and figures as people read them."""

import os
from collections.abc import Sequence
from typing import TextIO

STYLES = {"bold": 1, "red": 31, "green": 32, "yellow": 33}
SIZE_UNITS = ("kB", "MB", "GB", "TB", "PB")


def escaped(text: str) -> str:
    """`text` with whatever could steer a terminal, break a line or reorder one spelled out, as `\\x1b`."""
    if text.isprintable():
        return text
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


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


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "s")


def shape(dimensions: Sequence[int]) -> str:
    return "x".join(map(str, dimensions)) or "scalar"


def some(items: Sequence[str], most: int = 10) -> str:
    """The first few of `items`, and how many more there are."""
    more = f" and {len(items) - most:,} more" if len(items) > most else ""
    return ", ".join(items[:most]) + more

"""Pieces of messages, for the terminal, the report and errors alike."""

from collections.abc import Sequence


def escaped(text: str) -> str:
    """`text` with whatever could steer a terminal, break a line or reorder one spelled out, as `\\x1b`."""
    if text.isprintable():
        return text
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "s")


def name_some(names: Sequence[str], most: int = 8) -> str:
    """A list that fits in a message."""
    rest = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest

"""What a command comes to, before any of it is printed."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, slots=True)
class Failure:
    """Why a command gave no result."""

    kind: Literal["input", "system", "signal", "internal"]
    problems: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class Outcome:
    status: int
    result: object = None
    lines: Callable[[], Iterable[str]] = tuple
    """The result for people. Under `--json` it is never worked out."""
    warnings: Sequence[str] = ()
    failure: Failure | None = None
    detail: str = ""
    """What follows a failure's problems on standard error: help, or the traceback of a bug."""


@dataclass(frozen=True, slots=True)
class Request:
    """A parsed command line."""

    carry_out: Callable[[], Outcome]
    as_json: bool

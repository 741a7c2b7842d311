"""The one JSON document that `--json` prints."""

import json
import re
from dataclasses import dataclass
from typing import Any, Generic, Literal, TypeVar

import msgspec

from quantize_cli.cli.outcomes import Failure, Outcome
from quantize_cli.version import __version__

Result = TypeVar("Result")


@dataclass(frozen=True, slots=True)
class Document(Generic[Result]):
    """What `--json` prints. Exactly one of `result` and `failure` is null."""

    schema_version: Literal[1]
    qz_version: str
    command: str | None
    exit_status: int
    result: Result | None
    failure: Failure | None


def encode_outcome(outcome: Outcome, command: str | None) -> bytes | bytearray:
    """One line of ASCII, which means the same in every locale and does nothing to a terminal."""
    document = Document(1, __version__, command, outcome.status, outcome.result, outcome.failure)
    encoded, encode = bytearray(), msgspec.json.Encoder().encode_into
    try:
        encode(document, encoded)
    except UnicodeEncodeError:
        encode(_without_surrogates(msgspec.to_builtins(document)), encoded)
    encoded += b"\n"  # In place: the document can take tens of megabytes.
    if encoded.isascii():
        return encoded
    return re.sub(rb"[\x80-\xff]+", lambda run: json.dumps(run[0].decode())[1:-1].encode(), encoded)


def _without_surrogates(value: Any) -> Any:
    """A file name that is not UTF-8 reaches Python with lone surrogates, which JSON readers may reject."""
    if isinstance(value, str):
        return value.encode(errors="backslashreplace").decode()
    if isinstance(value, dict):
        return {_without_surrogates(key): _without_surrogates(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_without_surrogates(item) for item in value]
    return value

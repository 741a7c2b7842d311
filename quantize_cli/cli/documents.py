"""The one JSON document that `--json` prints."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, Generic, Literal, TypeVar

import msgspec

from quantize_cli.cli.outcomes import Failure, Outcome
from quantize_cli.version import __version__

Result = TypeVar("Result")

BATCH_TENSORS = 1000


@dataclass(frozen=True, slots=True)
class Document(Generic[Result]):
    """What `--json` prints. Exactly one of `result` and `failure` is null."""

    schema_version: Literal[1]
    qz_version: str
    command: str | None
    exit_status: int
    result: Result | None
    failure: Failure | None


def encode_outcome(outcome: Outcome, command: str | None) -> Iterable[bytes]:
    """The pieces of one line. Tensors are encoded as they are written, since all may take 50 MB."""
    result: Any = outcome.result
    tensors = getattr(result, "tensors", ())
    shortened = replace(result, tensors=()) if tensors else result
    document = _encode(Document(1, __version__, command, outcome.status, shortened, outcome.failure))
    # Inside a string these quotes would be escaped.
    before, key, after = document.partition(b'"tensors":[')
    batches = (
        b"," * (start > 0) + _encode(tensors[start : start + BATCH_TENSORS])[1:-1]
        for start in range(0, len(tensors), BATCH_TENSORS)
    )
    return chain([before + key], batches, [after + b"\n"])


def _encode(value: object) -> bytes:
    """As ASCII, which means the same in every locale and does nothing to a terminal."""
    try:
        encoded = msgspec.json.encode(value)
    except UnicodeEncodeError:
        encoded = msgspec.json.encode(_without_surrogates(msgspec.to_builtins(value)))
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

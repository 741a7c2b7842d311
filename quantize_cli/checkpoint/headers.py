"""Reads and checks the header of one safetensors file, without touching its data."""

import ctypes
import json
import math
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Annotated

import msgspec
import safetensors

from quantize_cli.checkpoint.documents import LFS_POINTER, file_size, lfs_pointer_error
from quantize_cli.checkpoint.failures import system_failures
from quantize_cli.checkpoint.inputs import watch
from quantize_cli.checkpoint.limits import MAX_ENTRY_BYTES, MAX_HEADER_BYTES, MAX_RANK, MAX_TENSORS
from quantize_cli.checkpoint.tensors import DTYPE_BITS, Shape, TensorInfo
from quantize_cli.errors import CheckpointError
from quantize_cli.wording import name_some

LENGTH_BYTES = 8
METADATA_KEY = "__metadata__"
BATCH_TENSORS = 4096
"""JSON is encoded in batches: all at once would show in peak memory, and one by one in time."""
CROWDED_TENSORS = 5000
"""From here on, the library's own check of a header is slow, so a canonical one is spared it."""
COMMON_DTYPES = frozenset(("F32", "F16", "BF16", "F8_E4M3", "I64", "I32", "I8", "U8"))
REPLACE = "download or save the file again"

OTHER_FORMATS = {
    b"PK\x03\x04": "a zip archive, as torch.save writes; qz never unpickles, so convert it to safetensors",
    b"\x80\x02\x8a\x0a": "a PyTorch pickle; qz never unpickles, so convert it to safetensors",
    b"GGUF": "a GGUF file; give it a name that ends in .gguf",
    b"<!DO": f"a web page; {REPLACE}",
    b"<!do": f"a web page; {REPLACE}",
    b"<htm": f"a web page; {REPLACE}",
}
"""Files that are mistaken for safetensors, by their first four bytes."""

Read = Callable[[int, int], bytes]
"""Gives a file's bytes, from a start and a count."""
Count = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]


class Entry(msgspec.Struct, gc=False):
    dtype: str
    shape: Annotated[tuple[Count, ...], msgspec.Meta(max_length=MAX_RANK)]
    data_offsets: tuple[Count, Count]


_decode_entry = msgspec.json.Decoder(Entry).decode


@dataclass(frozen=True, slots=True)
class Header:
    tensors: list[TensorInfo]
    """In the order of their bytes."""
    metadata: dict[str, str]
    is_canonical: bool = False
    """Whether it is, byte for byte, what safetensors writes for tensors that all its releases take."""


def read_header(path: Path) -> Header:
    watch(path)
    with system_failures(path):
        size = file_size(path)
        with path.open("rb") as file:

            def read(start: int, count: int) -> bytes:
                file.seek(start)
                return file.read(count)

            header = parse_header(read, size, path, str(path))
        is_crowded = len(header.tensors) >= CROWDED_TENSORS
        # Our own checks speak first, since they name the tensor at fault.
        if not (is_crowded and header.is_canonical) and (objection := _ask_library(path)):
            raise CheckpointError(f"{path}: safetensors refuses it ({objection}); {REPLACE}")
    if is_crowded:
        _release_freed_memory()
    return header


def parse_header(read: Read, size: int, file: Path, place: str) -> Header:
    """The header of a file of `size` bytes, which messages call `place`."""
    length = _header_length(read, size, place)
    names, entries, metadata, is_compact = _decode(read(LENGTH_BYTES, length), place)
    tensors = _locate(names, entries, LENGTH_BYTES + length, file, place)
    expected = tensors[-1].stop if tensors else LENGTH_BYTES + length
    if expected != size:
        fault = "is truncated" if size < expected else "has stray bytes at its end"
        raise CheckpointError(
            f"{place}: {fault}: it has {size:,} bytes, and its header describes {expected:,}; {REPLACE}"
        )
    # An empty tensor may have sides whose product overflows.
    are_common = all(tensor.dtype in COMMON_DTYPES and tensor.start < tensor.stop for tensor in tensors)
    return Header(tensors, metadata, is_compact and are_common)


def too_many_tensors_error(place: Path | str, limit: int = MAX_TENSORS) -> CheckpointError:
    return CheckpointError(f"{place}: has more tensors than the limit of {limit:,}")


def batches(count: int) -> Iterator[slice]:
    return (slice(start, start + BATCH_TENSORS) for start in range(0, count, BATCH_TENSORS))


def _ask_library(path: Path) -> str | None:
    try:
        safetensors.safe_open(path, "numpy")
    except safetensors.SafetensorError as error:
        return str(error)
    return None


def _release_freed_memory() -> None:
    """Hand freed memory back to the system, since glibc would keep it for the rest of the run."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def _header_length(read: Read, size: int, place: str) -> int:
    opening = read(0, min(size, len(LFS_POINTER)))
    if opening == LFS_POINTER.encode():
        raise lfs_pointer_error(place)
    if size < LENGTH_BYTES:
        raise CheckpointError(f"{place}: is truncated: it has only {size} bytes; {REPLACE}")
    length = int.from_bytes(opening[:LENGTH_BYTES], "little")
    if length > min(size, MAX_HEADER_BYTES) and opening[:4] in OTHER_FORMATS:
        raise CheckpointError(f"{place}: is not a safetensors file but {OTHER_FORMATS[opening[:4]]}")
    if length > MAX_HEADER_BYTES:
        raise CheckpointError(
            f"{place}: is not a valid safetensors file: it claims a header of {length:,} bytes, "
            f"and the limit is {MAX_HEADER_BYTES:,}; {REPLACE}"
        )
    if LENGTH_BYTES + length > size:
        raise CheckpointError(
            f"{place}: is truncated: it has {size:,} bytes, and its header alone needs "
            f"{LENGTH_BYTES + length:,}; {REPLACE}"
        )
    return length


def _decode(text: bytes, place: str) -> tuple[list[str], list[Entry], dict[str, str], bool]:
    """The last result says whether encoding the others gives `text` back, so that it hides nothing."""
    # Counting is much cheaper than parsing.
    if text.count(b'"data_offsets"') > MAX_TENSORS:
        raise too_many_tensors_error(place)
    subject = "its header"
    try:
        members = msgspec.json.decode(text, type=dict[str, msgspec.Raw])
        subject, raw_metadata = METADATA_KEY, bytes(members.pop(METADATA_KEY, b"null"))
        metadata = msgspec.json.decode(raw_metadata, type=dict[str, str] | None)
        if (entries := _decode_entries(members.values())) is None:
            for subject in members:  # One by one, to find the one at fault.
                if len(members[subject]) > MAX_ENTRY_BYTES:
                    raise ValueError(f"its entry is longer than the limit of {MAX_ENTRY_BYTES:,} bytes")
                _decode_entry(members[subject])
            raise ValueError("it cannot be decoded")
        # A repeated name hides an entry, whose brace is then left over.
        subject = "its header"
        names = list(members)
        del members
        is_compact = _is_encoding_of(text, names, entries, metadata)
        has_spare_braces = not is_compact and text.count(b"{") > 1 + raw_metadata.count(b"{") + len(entries)
        repeated = _repeated_names(text) if has_spare_braces else []
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        cause = "nested too deeply" if isinstance(error, RecursionError) else error
        raise CheckpointError(f"{place}: {subject} is damaged ({cause}); {REPLACE}") from error
    if repeated:
        raise CheckpointError(f"{place}: its header lists {name_some(repeated)} more than once; {REPLACE}")
    return names, entries, metadata or {}, is_compact


def _is_encoding_of(text: bytes, names: list[str], entries: list[Entry], metadata: object) -> bool:
    pieces = [b"" if metadata is None else msgspec.json.encode({METADATA_KEY: metadata})[1:-1]]
    tables = (dict(zip(names[batch], entries[batch], strict=True)) for batch in batches(len(names)))
    position, separator = 0, b"{"
    for piece in filter(None, chain(pieces, (msgspec.json.encode(table)[1:-1] for table in tables))):
        if not text.startswith(separator + piece, position):
            return False
        position, separator = position + 1 + len(piece), b","
    return text[position:].rstrip(b" ") == b"}"


def _decode_entries(members: Collection[msgspec.Raw]) -> list[Entry] | None:
    """None if any is at fault."""
    if max(map(len, members), default=0) <= MAX_ENTRY_BYTES:
        with suppress(msgspec.DecodeError, ValueError, RecursionError):
            return list(map(_decode_entry, members))
    return None


def _repeated_names(text: bytes) -> list[str]:
    names = json.loads(text, object_pairs_hook=lambda members: [name for name, _ in members])
    return [name for name, count in Counter(names).items() if count > 1]


def _locate(
    names: list[str], entries: list[Entry], data_start: int, file: Path, place: str
) -> list[TensorInfo]:
    # Tensors of one dtype and shape share the objects that say so.
    kinds: dict[tuple[str, Shape], tuple[str, Shape, int]] = {}
    offsets, tensors = [entry.data_offsets for entry in entries], []
    start, expected = data_start, 0
    for number in sorted(range(len(names)), key=offsets.__getitem__):
        name, entry, (first, last) = names[number], entries[number], offsets[number]
        if (kind := kinds.get(key := (entry.dtype, entry.shape))) is None:
            kind = kinds[key] = (*key, _checked_size(*key, f"{place}: {name}"))
        dtype, shape, size = kind
        if first != expected or last != expected + size:
            raise CheckpointError(
                f"{place}: {name} lies at bytes {[first, last]}, but its dtype, its shape and "
                f"the tensors before it imply {[expected, expected + size]}; {REPLACE}"
            )
        stop, expected = start + size, last
        tensors.append(TensorInfo(name, dtype, shape, file, start, stop))
        start = stop
    return tensors


def _checked_size(dtype: str, shape: Shape, place: str) -> int:
    if dtype not in DTYPE_BITS:
        raise CheckpointError(f"{place} has the unknown dtype {dtype!r}; {REPLACE}")
    size, spare_bits = divmod(math.prod(shape) * DTYPE_BITS[dtype], 8)
    if spare_bits:
        raise CheckpointError(f"{place} does not fill whole bytes; {REPLACE}")
    return size

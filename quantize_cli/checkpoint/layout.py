"""Gives each output tensor its file and byte range before any of them is written."""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate, chain, pairwise
from pathlib import Path

import msgspec

from quantize_cli.bulk import map_alike
from quantize_cli.checkpoint.failures import system_failures
from quantize_cli.checkpoint.headers import (
    LENGTH_BYTES,
    METADATA_KEY,
    Entry,
    batches,
    too_many_tensors_error,
)
from quantize_cli.checkpoint.limits import MAX_HEADER_BYTES, MAX_TENSORS
from quantize_cli.checkpoint.tensors import DTYPE_BITS, Shape, TensorInfo, TensorSpec
from quantize_cli.errors import CheckpointError
from quantize_cli.wording import name_some

ALIGNMENT = 8


Group = tuple[str, tuple[TensorSpec, ...]]
"""Tensors that stay in one shard: the start of their names, and specs that are named by the rest.

Groups that share one tuple of specs are laid out fastest.
"""


@dataclass(frozen=True, slots=True)
class Shard:
    name: str
    size: int

    def create(self, folder: Path, header: Iterable[bytes]) -> Path:
        """Write everything that comes before the data, and give the file its final size."""
        path = folder / self.name
        with system_failures(path), path.open("xb") as file:
            file.writelines(header)
            file.truncate(self.size)
        return path


@dataclass(frozen=True, slots=True)
class ManifestSlot:
    """The room that a header has for the manifest."""

    start: int
    stop: int
    shard_names: tuple[str, ...]
    """The room is in the first."""
    metadata: dict[str, str]
    """The checksum of each other key of the header."""

    def fill(self, folder: Path, manifest: bytes) -> None:
        assert len(manifest) <= self.stop - self.start, "the manifest outgrew the room that was left for it"
        path = folder / self.shard_names[0]
        with system_failures(path), path.open("r+b") as file:
            file.seek(self.start)
            file.write(manifest)


@dataclass(frozen=True)
class Files:
    """An output's weight files, of any container, before they are written."""

    shards: tuple[Shard, ...]
    manifest_slot: ManifestSlot | None

    @property
    def size(self) -> int:
        return sum(shard.size for shard in self.shards)

    def create(self, folder: Path) -> dict[str, TensorInfo]:
        """Write all but the data, and say where each tensor that was laid out goes."""
        raise NotImplementedError


class _Part(msgspec.Struct, frozen=True, gc=False):
    """A spec of a group, with its size worked out."""

    suffix: str
    dtype: str
    shape: Shape
    size: int


class _Form(msgspec.Struct, frozen=True, gc=False):
    """What groups of the same specs have in common."""

    count: int
    data_size: int
    header_size: int
    """Without the start of the names, and with offsets of one digit."""
    by_bits: dict[int, tuple[_Part, ...]]


@dataclass(frozen=True, slots=True)
class SafetensorsShard(Shard):
    header_size: int
    names: list[str]
    """In the order of their bytes."""
    parts: list[_Part]


@dataclass(frozen=True)
class Layout(Files):
    """Of safetensors files. Their headers are made only when they are written."""

    shards: tuple[SafetensorsShard, ...]
    stem: str
    opening: bytes
    """How each header starts."""

    def create(self, folder: Path) -> dict[str, TensorInfo]:
        return create_shards(self, folder)


def lay_out(
    groups: Iterable[Group], max_shard_size: int, metadata: Mapping[str, str], stem: str = "model"
) -> Layout:
    """Fill shards in order. A group stays in one, so a shard is too large only if it holds a single group."""
    opening = msgspec.json.encode({METADATA_KEY: {"format": "pt", **metadata}}, order="sorted")[:-1]
    contents = list(_fill_shards(list(groups), max_shard_size, LENGTH_BYTES + len(opening) + ALIGNMENT))
    shards = tuple(
        _measure_shard(
            _shard_name(stem, number, len(contents)), starts, forms, LENGTH_BYTES + len(opening) + size
        )
        for number, (starts, forms, size) in enumerate(contents, 1)
    )
    _check_names(list(chain.from_iterable(shard.names for shard in shards)))
    return Layout(shards, None, stem, opening)


def alone(spec: TensorSpec) -> Group:
    return spec.name, _unnamed(spec.dtype, spec.shape)


@lru_cache(maxsize=1024)
def _unnamed(dtype: str, shape: Shape) -> tuple[TensorSpec]:
    return (TensorSpec("", dtype, shape),)


def create_shards(layout: Layout, folder: Path) -> dict[str, TensorInfo]:
    """Write the headers and the index, and give each file its final size. The data is left to be written."""
    places = {}
    for shard in layout.shards:
        path, start = shard.create(folder, _header(shard, layout.opening)), shard.header_size
        for name, part in zip(shard.names, shard.parts, strict=True):
            stop = start + part.size
            places[name] = TensorInfo(name, part.dtype, part.shape, path, start, stop)
            start = stop
    # Without an index, vLLM takes a side file such as head.safetensors for a shard.
    if len(list(folder.glob("*.safetensors"))) > 1:
        _write_index(layout, folder / f"{layout.stem}.safetensors.index.json")
    return places


def _form(specs: Sequence[TensorSpec]) -> _Form:
    by_bits: dict[int, tuple[_Part, ...]] = defaultdict(tuple)
    for spec in specs:
        by_bits[DTYPE_BITS[spec.dtype]] += (_Part(spec.name, spec.dtype, spec.shape, spec.size),)
    entries = ({spec.name: Entry(spec.dtype, spec.shape, (0, 0))} for spec in specs)
    header_size = sum(len(msgspec.json.encode(entry)) - len("{}") + len(",") for entry in entries)
    return _Form(len(specs), sum(spec.size for spec in specs), header_size, by_bits)


def _fill_shards(
    groups: Sequence[Group], max_shard_size: int, empty_size: int
) -> Iterator[tuple[list[str], list[_Form], int]]:
    """For each shard its groups, and the size of their entries if each offset had one digit."""
    # Offsets are not known yet, so entries are counted at their longest.
    more_digits = 2 * (len(str(max_shard_size)) - 1)
    starts, specs = [start for start, _ in groups], [specs for _, specs in groups]
    forms = map_alike(_form, specs, map(id, specs))
    quoted_sizes = map(len, map(msgspec.json.Encoder().encode, starts))
    first, count, entries_size, data_size = 0, 0, 0, 0
    for number, (form, quoted_size) in enumerate(zip(forms, quoted_sizes, strict=True)):
        more_entries = form.header_size + form.count * (quoted_size - 2)
        header_size = empty_size + entries_size + more_entries + (count + form.count) * more_digits
        is_full = header_size + data_size + form.data_size > max_shard_size or header_size > MAX_HEADER_BYTES
        if is_full and count and form.count:
            yield starts[first:number], forms[first:number], entries_size
            first, count, entries_size, data_size = number, 0, 0, 0
        count += form.count
        entries_size += more_entries
        data_size += form.data_size
    yield starts[first:], forms[first:], entries_size


def _check_names(names: list[str]) -> None:
    if len(names) > MAX_TENSORS:
        raise too_many_tensors_error("the output")
    if len(set(names)) < len(names):
        clashes = [name for name, count in Counter(names).items() if count > 1]
        raise CheckpointError(
            f"{name_some(clashes)}: the source has a tensor of this name, and quantizing its layer would "
            "add another; keep that layer with --ignore"
        )


def _shard_name(stem: str, number: int, count: int) -> str:
    return f"{stem}.safetensors" if count == 1 else f"{stem}-{number:05}-of-{count:05}.safetensors"


def _measure_shard(
    name: str, starts: list[str], forms: list[_Form], shortest_header: int
) -> SafetensorsShard:
    names: list[str] = []
    parts: list[_Part] = []
    # With the widest dtypes first, every tensor is aligned to its elements.
    widths = {bits for form in {id(form): form for form in forms}.values() for bits in form.by_bits}
    for bits in sorted(widths, reverse=True):
        chosen = [form.by_bits[bits] for form in forms]
        names += [start + part.suffix for start, own in zip(starts, chosen, strict=True) for part in own]
        parts += chain.from_iterable(chosen)
    stops = list(accumulate([part.size for part in parts]))
    data_size = stops[-1] if stops else 0
    # Each stop but the last is also a start.
    powers = (10**power for power in range(1, len(str(data_size))))
    more_digits = sum(2 * (len(stops) - bisect_left(stops, power)) - 1 for power in powers)
    header_size = shortest_header + more_digits + len("}")
    header_size += -header_size % ALIGNMENT
    return SafetensorsShard(name, header_size + data_size, header_size, names, parts)


def _header(shard: SafetensorsShard, opening: bytes) -> Iterator[bytes]:
    length = shard.header_size - LENGTH_BYTES
    yield length.to_bytes(LENGTH_BYTES, "little") + opening
    offsets, left = (
        pairwise(accumulate([part.size for part in shard.parts], initial=0)),
        length - len(opening),
    )
    for batch in batches(len(shard.names)):
        parts = shard.parts[batch]
        entries = map(Entry, [part.dtype for part in parts], [part.shape for part in parts], offsets)
        text = b"," + msgspec.json.encode(dict(zip(shard.names[batch], entries, strict=True)))[1:-1]
        left -= len(text)
        yield text
    assert 0 < left <= ALIGNMENT, "the header has another size than was laid out"
    yield b"}".ljust(left)


def _write_index(layout: Layout, path: Path) -> None:
    total_size = sum(shard.size - shard.header_size for shard in layout.shards)
    with system_failures(path), path.open("xb") as file:
        file.write(b'{\n  "metadata": {\n    "total_size": %d\n  },\n  "weight_map": {' % total_size)
        separator = b""
        for shard in layout.shards:
            for batch in batches(len(shard.names)):
                entries = msgspec.json.encode(dict.fromkeys(shard.names[batch], shard.name))
                file.write(separator + msgspec.json.format(entries, indent=4)[1:-2])
                separator = b","
        file.write(b"\n  }\n}\n")

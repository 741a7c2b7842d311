"""Quantize small weights of one shape together, as a mixture of experts has tens of thousands of them.

One by one, the interpreter would spend longer on each than the kernel does. The bytes are the same.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from xxhash import xxh3_64_digest

from quantize_cli.checkpoint.ranges import OpenFiles
from quantize_cli.compressed.encodings import DENSE_ELEMENTS, Part
from quantize_cli.jobs.bands import Route, route
from quantize_cli.jobs.batches import Step
from quantize_cli.jobs.checksums import Receipt, shared
from quantize_cli.jobs.encoding import EncodeBand, encoder_for
from quantize_cli.jobs.readers import buffer
from quantize_cli.jobs.runners import stop_if_asked
from quantize_cli.numerics.encoder import Encoder
from quantize_cli.numerics.packing import Bytes


def in_stacks(steps: Sequence[Step[Any]], files: OpenFiles) -> list[Any]:
    results: list[Any] = [None] * len(steps)
    alike: dict[object, dict[int, EncodeBand]] = defaultdict(dict)
    for index, step in enumerate(steps):
        if isinstance(step, EncodeBand) and step.weight.encoding is None and step.size == step.weight.size:
            alike[step.weight.shape, step.weight.dtype, step.encoding, step.global_scale][index] = step
        else:
            results[index] = step.run(files)
    for bands in alike.values():
        for index, receipt in zip(bands, _encode_alike(list(bands.values()), files), strict=True):
            results[index] = receipt
    return results


def _encode_alike(bands: list[EncodeBand], files: OpenFiles) -> Iterator[Receipt]:
    first = bands[0]
    path = route(first.weight.shape, first.encoding, first.start, first.stop)
    encoder = encoder_for(path.matrices[0], DENSE_ELEMENTS[first.weight.dtype], first.encoding, first.method)
    capacity = min(encoder.stack_capacity(path.matrices[0]), len(bands))
    if capacity < 2 or path.axis or len(path.matrices) > 1:
        yield from (band.run(files) for band in bands)
    else:
        for start in range(0, len(bands), capacity):
            yield from _encode_stack(bands[start : start + capacity], path, encoder, files)


def _encode_stack(
    bands: list[EncodeBand], path: Route, encoder: Encoder, files: OpenFiles
) -> Iterator[Receipt]:
    stop_if_asked()
    count, matrix = len(bands), path.matrices[0]
    stack = buffer("source", count * bands[0].weight.size)
    sources = _split(stack, count)
    for band, source in zip(bands, sources, strict=True):
        files.read(band.weight.parts[Part.VALUES], 0, source)
    tile, deviations = encoder.encode_stack(matrix, count, stack, bands[0].global_scale)
    for band, deviation in zip(bands, deviations, strict=True):
        if not deviation.is_within(path.limit):
            band.run(files)  # It raises, with the value's position.
    zero_points = tile.zero_points.reshape(count, tile.zero_points.size // count)
    parts = zip(_split(tile.codes, count), _split(tile.scales, count), zero_points, strict=True)
    for band, source, (codes, scales, zeros), deviation in zip(
        bands, sources, parts, deviations, strict=True
    ):
        stored: list[memoryview | bytes] = [
            codes,
            scales,
            *(data for _, data in band.closing_parts(path, [zeros])),
        ]
        for target, data in zip(band.targets, stored, strict=True):
            files.write(target, 0, data)
        every = [source, *stored]
        yield Receipt(shared(tuple(map(len, every))), b"".join(map(xxh3_64_digest, every)), deviation)


def _split(data: Bytes, count: int) -> list[memoryview]:
    view, size = data.data, len(data) // count
    return [view[start : start + size] for start in range(0, len(data), size)]

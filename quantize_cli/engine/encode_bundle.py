"""Quantize many small weights in one step, to the bytes and results that `EncodeBand` gives for each."""

from array import array
from collections.abc import Sequence
from itertools import repeat
from pathlib import Path
from typing import Any

import msgspec

from quantize_cli.checkpoint.ranges import OpenFiles
from quantize_cli.checkpoint.tensors import TensorInfo
from quantize_cli.engine.checksums import WriteResult, one_piece_digests, shared
from quantize_cli.engine.encode import refuse_overflow, refuse_values
from quantize_cli.engine.stacks import Kind, stacks
from quantize_cli.numerics.error_stats import ErrorStats
from quantize_cli.numerics.schemes import Method
from quantize_cli.weights.readers import read_stack
from quantize_cli.weights.reading import buffer, split
from quantize_cli.weights.weight import Weight


class Targets(msgspec.Struct, frozen=True, gc=False):
    """Where tensors go, in a tenth of the memory that their records and names take."""

    files: list[Path]
    starts: "array[int]"
    stops: "array[int]"

    @staticmethod
    def of(tensors: Sequence[TensorInfo]) -> "Targets":
        starts, stops = [one.start for one in tensors], [one.stop for one in tensors]
        return Targets([one.file for one in tensors], array("q", starts), array("q", stops))

    @property
    def tensors(self) -> list[TensorInfo]:
        blanks = repeat("a bundled tensor"), repeat("U8"), repeat(())
        return list(map(TensorInfo, *blanks, self.files, self.starts, self.stops))


class EncodeBundle(msgspec.Struct, frozen=True, gc=False):
    weights: list[Weight]
    kinds: list[Kind]
    global_scales: list[float]
    method: Method
    targets: Targets
    """The stored tensors of each weight in turn."""
    size: int

    @property
    def tensors(self) -> Sequence[TensorInfo]:
        return [*(tensor for weight in self.weights for tensor in weight.tensors), *self.targets.tensors]

    def run(self, files: OpenFiles) -> list[WriteResult]:
        results: list[Any] = [None] * len(self.weights)
        stored: list[Any] = results.copy()
        # The encoder's own buffers last only until its next stack, and the bundle is written at once.
        room = buffer("bundle", sum([sum(kind.stored_sizes) for kind in self.kinds])).data
        for places in stacks(self.kinds, zip(self.kinds, self.global_scales, strict=True)):
            kind, weights = self.kinds[places[0]], [self.weights[place] for place in places]
            values, scale = read_stack(files, weights, "source"), self.global_scales[places[0]]
            sources = split(values, len(weights))
            digests = [one_piece_digests([b""] * len(weights) if kind.is_computed else sources)]
            parts, errors = kind.encoding.codec.encode_stack(
                kind.route.band, values, kind.element, self.method, scale
            )
            _screen(files, kind, weights, errors)
            columns = []
            for part in parts:
                room[: len(part)] = part
                columns.append(split(room[: len(part)], len(weights)))
                room = room[len(part) :]
            digests += map(one_piece_digests, columns)
            joined, sizes = map(b"".join, zip(*digests, strict=True)), shared((kind.size, *kind.stored_sizes))
            for place, own, digest, stats in zip(
                places, zip(*columns, strict=True), joined, errors, strict=True
            ):
                stored[place], results[place] = own, WriteResult(sizes, digest, stats)
        files.write_each(self.targets.tensors, [data for own in stored for data in own])
        return results


def _screen(files: OpenFiles, kind: Kind, weights: Sequence[Weight], errors: Sequence[ErrorStats]) -> None:
    encoding, limit = kind.encoding, kind.route.limit
    for weight, stats in zip(weights, errors, strict=True):
        if not stats.is_within(limit):
            refuse_values(weight, kind.route, files)
        refuse_overflow(weight, encoding, stats)

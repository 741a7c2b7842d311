"""Quantize one band of a weight, from the source's bytes to the output's."""

import math
import threading
from collections.abc import Iterable, Mapping
from pathlib import Path

import msgspec
import numpy as np
import xxhash
from numpy.typing import NDArray

from quantize_cli.checkpoint.ranges import OpenFiles
from quantize_cli.checkpoint.tensors import TensorInfo
from quantize_cli.compressed.encodings import Encoding, Part
from quantize_cli.compressed.weights import Weight
from quantize_cli.jobs.checksums import spans
from quantize_cli.jobs.readers import Reader, matrices_of, open_reader
from quantize_cli.numerics.deviation import Deviation
from quantize_cli.numerics.elements import Element
from quantize_cli.numerics.encoder import Encoder
from quantize_cli.numerics.packing import Bytes, Packing, pack
from quantize_cli.numerics.schemes import Method
from quantize_cli.numerics.screening import largest_value, refuse_unusable
from quantize_cli.numerics.tiling import Matrix, band_values, covering, matrices

LARGEST_WEIGHT = 2.0**48
"""Anything larger is damage, and its square would overflow the error sums."""
MOST_ENCODERS = 8
GATHERED_BYTES = 1 << 18
"""Smaller pieces are gathered, since each write takes the file's lock."""

_thread = threading.local()


class Band(msgspec.Struct, frozen=True, gc=False):
    """The values of a weight from position `start` up to `stop`."""

    weight: Weight
    encoding: Encoding
    start: int
    stop: int

    @property
    def size(self) -> int:
        return self.weight.size * (self.stop - self.start) // self.weight.count

    @property
    def shard(self) -> Path:
        return next(iter(self.weight.parts.values())).file

    @property
    def tensors(self) -> Iterable[TensorInfo]:
        return self.weight.parts.values()

    def open(self, files: OpenFiles) -> tuple[Reader, list[Matrix]]:
        block, shape = self.encoding.scheme.block, self.weight.shape
        reader = open_reader(files, self.weight, "source", block.row_axis(shape))
        return reader, covering(matrices(shape, block), self.start, self.stop)


def band_spans(weight: Weight, encoding: Encoding) -> list[tuple[int, int]]:
    """They depend on the shape and scheme alone, so the output is the same at any thread count."""
    whole = matrices_of(weight, encoding.scheme.block)
    return spans(weight.count, band_values(whole)) if whole else []


class FindPeak(Band, frozen=True):
    def run(self, files: OpenFiles) -> float:
        reader, found = self.open(files)
        return max(
            _encoder(matrix, reader.element, self.encoding, "minmax").peak(matrix, reader.read)
            for matrix in found
        )


class Piece(msgspec.Struct, frozen=True, gc=False):
    """What a band read from a tensor or wrote to it."""

    size: int
    digest: bytes


class EncodedBand(msgspec.Struct, frozen=True, gc=False):
    source: Piece
    written: Mapping[Part, Piece]
    deviation: Deviation


class EncodeBand(Band, frozen=True):
    method: Method
    global_scale: float
    targets: Mapping[Part, TensorInfo] | None
    """None measures the errors and writes nothing."""

    @property
    def shard(self) -> Path:
        return self.targets[Part.CODES].file if self.targets else super().shard

    @property
    def tensors(self) -> Iterable[TensorInfo]:
        return (*self.weight.parts.values(), *(self.targets or {}).values())

    def run(self, files: OpenFiles) -> EncodedBand:
        reader, found = self.open(files)
        scheme = self.encoding.scheme
        limit = min(largest_value(scheme), LARGEST_WEIGHT)
        output = _BandOutput(files, self, found[0], self.targets) if self.targets else None
        source, deviations = xxhash.xxh3_64(), []
        for matrix in found:
            encoder = _encoder(matrix, reader.element, self.encoding, self.method)
            for tile in encoder.encode(matrix, reader.read, self.global_scale):
                if not encoder.is_within(limit):
                    refuse_unusable(self.weight.name, self.weight.shape, scheme, tile, reader.element, limit)
                if output:
                    source.update(tile.source.data)
                    output.add(tile.codes, tile.scales, tile.zero_points)
            deviations.append(encoder.deviation)
        read = Piece((self.stop - self.start) * reader.element.bits // 8, source.digest())
        return EncodedBand(read, output.finish() if output else {}, Deviation.total(deviations))


def _encoder(matrix: Matrix, source: Element, encoding: Encoding, method: Method) -> Encoder:
    """This thread's encoder for such matrices. Layers repeat, so its buffers stay warm."""
    held: dict[object, Encoder] = _thread.__dict__.setdefault("encoders", {})
    key = (matrix.columns, matrix.block_rows, matrix.block_columns, source, encoding, method)
    encoder = held.get(key)
    if encoder is None:
        if len(held) == MOST_ENCODERS:
            del held[next(iter(held))]
        encoder = held[key] = Encoder(matrix, source, encoding.scheme, method, encoding.packing)
    return encoder


class _Sink:
    """Hashes and writes consecutive bytes of one stored tensor."""

    def __init__(self, files: OpenFiles, tensor: TensorInfo, offset: int) -> None:
        self._files, self._tensor, self._start, self._offset = files, tensor, offset, offset
        self._digest, self._gathered = xxhash.xxh3_64(), bytearray()

    def add(self, data: memoryview) -> None:
        if not self._gathered and data.nbytes >= GATHERED_BYTES // 4:
            return self._write(data)
        self._gathered += data
        if len(self._gathered) >= GATHERED_BYTES:
            self._flush()
        return None

    def finish(self) -> Piece:
        self._flush()
        return Piece(self._offset - self._start, self._digest.digest())

    def _flush(self) -> None:
        if self._gathered:
            self._write(memoryview(self._gathered))
            self._gathered = bytearray()

    def _write(self, data: memoryview) -> None:
        self._digest.update(data)
        self._files.write(self._tensor, self._offset, data)
        self._offset += data.nbytes


class _BandOutput:
    """Puts a band's codes, scales and zero points where its encoding stores them."""

    def __init__(
        self, files: OpenFiles, band: EncodeBand, first: Matrix, targets: Mapping[Part, TensorInfo]
    ) -> None:
        self._encoding, self._across = band.encoding, first.across
        scheme, block = band.encoding.scheme, first.first_block
        offsets = {
            Part.CODES: band.encoding.packing.first_bit(first.start, first.columns) // 8,
            Part.SCALES: block * scheme.scale.bits // 8,
        }
        if not scheme.symmetric:
            bits = scheme.element.bits
            offsets[Part.ZERO_POINTS] = (
                block * bits // 8 if band.encoding.packs_zero_points else block * math.ceil(bits / 8)
            )
        self._sinks = {part: _Sink(files, targets[part], offset) for part, offset in offsets.items()}
        self._zero_points: list[NDArray[np.int16]] = []
        if band.start == 0:
            for part, values, dtype in (
                (Part.SHAPE, band.weight.shape, "<i8"),
                (Part.GLOBAL_SCALE, (band.global_scale,), "<f4"),
            ):
                if part in targets:
                    self._sinks[part] = _Sink(files, targets[part], 0)
                    self._sinks[part].add(np.array(values, dtype).data)

    def add(self, codes: Bytes, scales: Bytes, zero_points: NDArray[np.int16]) -> None:
        self._sinks[Part.CODES].add(codes.data)
        self._sinks[Part.SCALES].add(scales.data)
        if zero_points.size:
            self._zero_points.append(zero_points.copy())

    def finish(self) -> dict[Part, Piece]:
        if self._zero_points:
            self._sinks[Part.ZERO_POINTS].add(self._stored_zero_points().data)
        return {part: sink.finish() for part, sink in self._sinks.items()}

    def _stored_zero_points(self) -> NDArray[np.integer]:
        zero_points, bits = np.concatenate(self._zero_points), self._encoding.scheme.element.bits
        if not self._encoding.packs_zero_points:
            return zero_points.astype(np.int8 if bits <= 8 else np.int16)
        down_the_rows = (zero_points.reshape(-1, self._across).T + (1 << (bits - 1))).view(np.uint16)
        return pack(down_the_rows, Packing(bits, 32)).view(np.int32).reshape(self._across, -1).T.ravel()

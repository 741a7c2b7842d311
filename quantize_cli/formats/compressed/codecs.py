"""The ways in which compressed-tensors, and qz's own layout, store a scheme's codes and scales."""

import math
import struct
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from quantize_cli.checkpoint.ranges import OpenFiles
from quantize_cli.checkpoint.tensors import TensorSpec
from quantize_cli.formats.compressed.decoding import ZeroPoints, decode_stack, open_decoder
from quantize_cli.numerics.blocks import Block, Shape, ceil_divide
from quantize_cli.numerics.decoder import Decoder
from quantize_cli.numerics.elements import BF16, E8M0, F16, F32, FP6_E2M3, FP8_E4M3, Element
from quantize_cli.numerics.encoder import Encoder, Runs, encoder_for, stack_capacity
from quantize_cli.numerics.error_stats import ErrorStats
from quantize_cli.numerics.moving import move_codes
from quantize_cli.numerics.packing import Bytes, Packing, pack, unpack
from quantize_cli.numerics.quantized import Quantized
from quantize_cli.numerics.schemes import MICROSCALED_SCHEMES, Method, Scheme
from quantize_cli.numerics.tiling import Matrix, See
from quantize_cli.weights.decoded import Decoded
from quantize_cli.weights.encoding import (
    Band,
    Codec,
    Encoded,
    EncodedStack,
    Encoding,
    Part,
    Parts,
    Solution,
    matrices_of,
)
from quantize_cli.weights.reading import Reader, Reading

METHOD = "compressed-tensors"
# Loaders misread an MX scale that is labelled F8_E8M0.
SCALE_DTYPES = {F32: "F32", F16: "F16", BF16: "BF16", FP8_E4M3: "F8_E4M3", E8M0: "U8"}


@dataclass(frozen=True, slots=True)
class Compression:
    """A codec with codes, scales and zero points in tensors of their own. A config calls it a `format`."""

    name: str
    suffix: str = field(compare=False)
    """The suffix of the tensor of codes, which has `dtype`. Each of its rows fills whole words."""
    dtype: str = field(compare=False)
    word_bits: int = field(default=8, compare=False)

    def __str__(self) -> str:
        return self.name

    @property
    def is_standard(self) -> bool:
        return self.name in STANDARD

    @property
    def keeps_blocks(self) -> bool:
        return True

    def packing(self, scheme: Scheme) -> Packing:
        if self.dtype == "I8":
            return Packing(8, twos_complement=True)
        return Packing(scheme.element.bits, self.word_bits)

    def zero_points(self, scheme: Scheme) -> ZeroPoints:
        is_packed = self.word_bits == 32 and scheme.block.granularity in ("group", "channel")
        return ZeroPoints(scheme.element.bits, is_packed)

    def tensors(self, shape: Shape, encoding: Encoding) -> Mapping[Part, TensorSpec]:
        scheme, is_stream = encoding.scheme, self.word_bits == 1
        blocks, bits = scheme.block.scale_shape(shape), self.packing(scheme).bits
        scale_shape = (1,) if scheme.block.granularity == "tensor" and not is_stream else blocks
        codes: Shape = (ceil_divide(math.prod(shape) * bits, 8),)
        if not is_stream:
            codes = (shape[0], ceil_divide(shape[1] * bits, self.word_bits))
        parts = {
            Part.CODES: TensorSpec(self.suffix, self.dtype, codes),
            Part.SCALES: TensorSpec("_scale", SCALE_DTYPES[scheme.scale], scale_shape),
        }
        if not scheme.symmetric:
            parts[Part.ZERO_POINTS] = self.zero_points(scheme).tensor(scale_shape)
        if scheme.has_global_scale:
            parts[Part.GLOBAL_SCALE] = TensorSpec("_global_scale", "F32", (1,))
        if self.word_bits != 8:
            parts[Part.SHAPE] = TensorSpec("_shape", "I64", (len(shape),))
        return parts

    def offsets(self, band: Band) -> Sequence[int]:
        scheme, first = band.encoding.scheme, band.matrices[0]
        offsets = {
            Part.CODES: self.packing(scheme).first_bit(band.start, first.columns) // 8,
            Part.SCALES: first.first_block * scheme.scale.bits // 8,
            Part.ZERO_POINTS: self.zero_points(scheme).offset(first.first_block),
        }
        return [offsets.get(part, 0) for part in self.tensors(band.shape, band.encoding)]

    def encode(
        self, band: Band, reader: Reader, see: See, method: Method, global_scale: float
    ) -> Iterator[Encoded]:
        def runs(matrix: Matrix) -> Runs:
            encoder = self._encoder(band, matrix, reader.element, method)
            encoded = encoder.encode(matrix, reader.read, see, global_scale, band.survey)
            return ((run, encoder.stats) for run in encoded)

        return self._encoded(band, map(runs, band.matrices), global_scale)

    def move(self, band: Band, source: Decoder, see: See) -> Iterator[Encoded]:
        scheme, packing = band.encoding.scheme, self.packing(band.encoding.scheme)
        moved = (move_codes(source, band.shape, one, scheme, packing, see) for one in band.matrices)
        return self._encoded(band, moved, source.global_scale)

    def store(self, band: Band, solution: Solution) -> Sequence[bytes]:
        assert isinstance(solution, Quantized)
        scheme = band.encoding.scheme
        codes = unpack(solution.codes, *scheme.block.matrix_shape(band.shape), Packing(scheme.element.bits))
        zero_points = np.array(() if solution.zero_points is None else solution.zero_points, np.int16)
        closing = self._closing(band, zero_points, solution.global_scale or 1.0)
        return pack(codes, self.packing(scheme)).tobytes(), solution.scales.tobytes(), *closing

    def decode(self, name: str, shape: Shape, encoding: Encoding, parts: Parts, reading: Reading) -> Reader:
        return Decoded(name, shape, self.open_codes(name, shape, encoding, parts, reading), reading)

    def open_codes(
        self, name: str, shape: Shape, encoding: Encoding, parts: Parts, reading: Reading
    ) -> Decoder:
        scheme = encoding.scheme
        matrices_of(name, shape, scheme.block)
        return open_decoder(scheme, self.packing(scheme), self.zero_points(scheme), parts, reading.files)

    def rows(
        self, shape: Shape, encoding: Encoding, parts: Parts, start: int, wanted: Shape
    ) -> tuple[Encoding, Parts] | None:
        return None

    def stack_capacity(self, band: Band) -> int:
        is_plain = len(band.matrices) == 1 and not band.axis
        return stack_capacity(band.matrices[0], self.packing(band.encoding.scheme)) if is_plain else 0

    def encode_stack(
        self, band: Band, values: Bytes, element: Element, method: Method, global_scale: float
    ) -> EncodedStack:
        scheme, matrix = band.encoding.scheme, band.matrices[0]
        count = 8 * len(values) // element.bits // matrix.stop
        encoder = self._encoder(band, matrix, element, method)
        tile, errors = encoder.encode_stack(matrix, count, values, global_scale)
        rows = tile.zero_points.reshape(count, tile.zero_points.size // count)
        if scheme.symmetric:  # Nothing but zero points can differ between the weights' closings.
            closing = [part * count for part in self._closing(band, rows[0], global_scale)]
        else:
            closings = (self._closing(band, zero_points, global_scale) for zero_points in rows)
            closing = list(map(b"".join, zip(*closings, strict=True)))
        return EncodedStack((tile.codes.data, tile.scales.data, *closing), errors)

    def decode_stack(self, band: Band, stack: Sequence[Parts], files: OpenFiles) -> Bytes:
        scheme = band.encoding.scheme
        return decode_stack(
            band.matrices[0], scheme, self.packing(scheme), self.zero_points(scheme), stack, files
        )

    def _encoder(self, band: Band, matrix: Matrix, source: Element, method: Method) -> Encoder:
        scheme, signed = band.encoding.scheme, method == "search" and band.encoding.has_signed_scales
        return encoder_for(matrix, source, scheme, method, self.packing(scheme), signed=signed)

    def _encoded(self, band: Band, matrices: Iterable[Runs], global_scale: float) -> Iterator[Encoded]:
        zero_points, stats = [np.empty(0, np.int16)], ErrorStats()
        for runs in matrices:
            before = stats
            for run, so_far in runs:
                stats = ErrorStats.total([before, so_far])
                zero_points.append(run.zero_points.copy())
                yield Encoded((run.codes.data, run.scales.data), stats)
        closing = self._closing(band, np.concatenate(zero_points), global_scale)
        yield Encoded((b"", b"", *closing), stats)

    def _closing(self, band: Band, zero_points: NDArray[np.int16], global_scale: float) -> Iterator[bytes]:
        """What a band stores after its codes and scales. The first band alone stores the last two."""
        scheme = band.encoding.scheme
        if not scheme.symmetric:
            yield self.zero_points(scheme).store(zero_points.reshape(-1), band.matrices[0].across)
        if band.start == 0 and scheme.has_global_scale:
            yield struct.pack("<f", global_scale)
        if band.start == 0 and self.word_bits != 8:
            yield struct.pack(f"<{len(band.shape)}q", *band.shape)


PACKED = Compression("pack-quantized", "_packed", "I32", word_bits=32)
INT = Compression("int-quantized", "", "I8")
FLOAT = Compression("float-quantized", "", "F8_E4M3")
NVFP4 = Compression("nvfp4-pack-quantized", "_packed", "U8")
MXFP4 = Compression("mxfp4-pack-quantized", "_packed", "U8")
MXFP6 = Compression("mxfp6-pack-quantized", "_packed", "U8")
MXFP8 = Compression("mxfp8-quantized", "", "F8_E4M3")
QZ = Compression("qz-packed-v1", "_codes", "U8", word_bits=1)
"""Our own layout, for what compressed-tensors cannot hold: one stream of bits, whatever the shape."""

STANDARD = {codec.name: codec for codec in (PACKED, INT, FLOAT, NVFP4, MXFP4, MXFP6, MXFP8)}
MICROSCALED: Mapping[Codec, Scheme] = {
    NVFP4: MICROSCALED_SCHEMES["nvfp4"],
    MXFP4: MICROSCALED_SCHEMES["mxfp4"],
    MXFP6: Scheme(FP6_E2M3, Block.group(32), scale=E8M0),
    MXFP8: MICROSCALED_SCHEMES["mxfp8"],
}
"""The codecs that hold one scheme only, and that loaders always rebuild in BF16."""

CODE_SUFFIXES = ("", PACKED.suffix, QZ.suffix)
SCALE_SUFFIXES = ("_scale", "_zero_point", "_global_scale")
PART_SUFFIXES = (*CODE_SUFFIXES, *SCALE_SUFFIXES, "_shape", "_g_idx")
"""All that may follow a weight's name in those of its tensors, whichever tool wrote them."""

"""The codec of ggml's block types: one tensor, in which each block holds its own scales."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache

from quantize_cli.checkpoint.ranges import OpenFiles
from quantize_cli.checkpoint.tensors import TensorInfo, TensorSpec
from quantize_cli.numerics.blocks import Shape, ceil_divide
from quantize_cli.numerics.decoder import Decoder
from quantize_cli.numerics.elements import E8M0, F32, Element
from quantize_cli.numerics.encoder import Runs, encoder_for
from quantize_cli.numerics.error_stats import ErrorStats
from quantize_cli.numerics.ggml.coder import coder_for
from quantize_cli.numerics.ggml.layouts import Packed
from quantize_cli.numerics.ggml.moving import as_blocks
from quantize_cli.numerics.ggml.searches import recipe_for
from quantize_cli.numerics.ggml.types import BLOCK_TYPES, BlockType, scheme_of
from quantize_cli.numerics.moving import move_codes
from quantize_cli.numerics.packing import Bytes, Packing, require_size
from quantize_cli.numerics.schemes import Method
from quantize_cli.numerics.tiling import TILE_VALUES, Matrix, See
from quantize_cli.weights.decoded import require_fit
from quantize_cli.weights.encoding import Band, Encoded, EncodedStack, Encoding, Part, Parts, Solution
from quantize_cli.weights.reading import Reader, Reading, buffer, read_bytes, split
from quantize_cli.weights.views import byte_range

NIBBLES = Packing(4)


@cache
def encoding_of(type_name: str, dtype: str) -> Encoding:
    """The encoding of a block type, such as Q4_K, for a weight whose rows are whole blocks."""
    block_type = BLOCK_TYPES[type_name]
    return Encoding(scheme_of(block_type), BlockCodec(block_type), dtype)


@dataclass(frozen=True, slots=True)
class BlockCodec:
    block_type: BlockType
    name: str = "gguf"
    suffix: str = ""
    is_standard: bool = True
    keeps_blocks: bool = False

    def __str__(self) -> str:
        return self.name

    def tensors(self, shape: Shape, encoding: Encoding) -> Mapping[Part, TensorSpec]:
        return {Part.CODES: TensorSpec(self.suffix, self.block_type.name, shape)}

    def offsets(self, band: Band) -> Sequence[int]:
        return [self._size(band.start)]

    def encode(
        self, band: Band, reader: Reader, see: See, method: Method, global_scale: float
    ) -> Iterator[Encoded]:
        if self.block_type.scale == E8M0:
            return _converted(_plain_runs(band, matrix, reader, see, method) for matrix in band.matrices)
        return self._searched(band, reader, see, method)

    def move(self, band: Band, source: Decoder, see: See) -> Iterator[Encoded]:
        scheme = band.encoding.scheme
        return _converted(move_codes(source, band.shape, one, scheme, NIBBLES, see) for one in band.matrices)

    def store(self, band: Band, solution: Solution) -> Sequence[bytes]:
        assert isinstance(solution, Packed)
        require_size("a solution's bytes", self._size(math.prod(band.shape)), solution.data.nbytes)
        return [solution.data.tobytes()]

    def decode(self, name: str, shape: Shape, encoding: Encoding, parts: Parts, reading: Reading) -> Reader:
        return _Decoded(name, self.block_type, parts[Part.CODES], reading)

    def open_codes(self, name: str, shape: Shape, encoding: Encoding, parts: Parts, reading: Reading) -> None:
        return None

    def rows(
        self, shape: Shape, encoding: Encoding, parts: Parts, start: int, wanted: Shape
    ) -> tuple[Encoding, Parts] | None:
        if not wanted or start % self.block_type.values or wanted[-1] % self.block_type.values:
            return None
        return encoding, {Part.CODES: byte_range(parts[Part.CODES], wanted, start)}

    def stack_capacity(self, band: Band) -> int:
        is_plain = len(band.matrices) == 1 and self.block_type.scale != E8M0
        return TILE_VALUES // band.matrices[0].stop if is_plain else 0

    def encode_stack(
        self, band: Band, values: Bytes, element: Element, method: Method, global_scale: float
    ) -> EncodedStack:
        count = 8 * len(values) // element.bits // band.matrices[0].stop
        recipe = recipe_for(self.block_type, method)
        data, errors = coder_for(self.block_type).encode(values, element, recipe, count)
        return EncodedStack([data.data], errors)

    def decode_stack(self, band: Band, stack: Sequence[Parts], files: OpenFiles) -> Bytes:
        count = len(stack) * band.matrices[0].stop
        data, values = buffer("stored blocks", self._size(count)), buffer("stored stack", 4 * count)
        files.read_each([parts[Part.CODES] for parts in stack], split(data, len(stack)))
        coder_for(self.block_type).decode(data, F32, values)
        return values

    def _searched(self, band: Band, reader: Reader, see: See, method: Method) -> Iterator[Encoded]:
        coder, recipe, stats = coder_for(self.block_type), recipe_for(self.block_type, method), ErrorStats()
        for matrix in band.matrices:
            for tile in matrix.slices(matrix.rows_in(TILE_VALUES)):
                source = reader.read(tile.start, tile.stop)
                see(source)
                data, errors = coder.encode(source, reader.element, recipe)
                stats = ErrorStats.total([stats, *errors])
                yield Encoded([data.data], stats)

    def _size(self, values: int) -> int:
        return values // self.block_type.values * self.block_type.size


def _plain_runs(band: Band, matrix: Matrix, reader: Reader, see: See, method: Method) -> Runs:
    """MXFP4 is a plain scheme too. Values that were MXFP4 before come through its encoder exactly."""
    encoder = encoder_for(matrix, reader.element, band.encoding.scheme, method, NIBBLES)
    return ((run, encoder.stats) for run in encoder.encode(matrix, reader.read, see))


def _converted(matrices: Iterable[Runs]) -> Iterator[Encoded]:
    stats = ErrorStats()
    for runs in matrices:
        before = stats
        for run, so_far in runs:
            stats = ErrorStats.total([before, so_far])
            yield Encoded([as_blocks(run).data], stats)


class _Decoded:
    def __init__(self, name: str, block_type: BlockType, tensor: TensorInfo, reading: Reading) -> None:
        self.element = reading.element or F32
        self._name, self._type, self._tensor, self._reading = name, block_type, tensor, reading

    def read(self, start: int, stop: int) -> Bytes:
        block, reading, width = self._type, self._reading, self.element.bits // 8
        first, last = start // block.values, ceil_divide(stop, block.values)
        data = read_bytes(reading.files, self._tensor, "stored blocks", first * block.size, last * block.size)
        values = buffer(reading.role, (last - first) * block.values * width)
        require_fit(self._name, coder_for(block).decode(data, self.element, values), reading.element)
        return values[start % block.values * width :][: (stop - start) * width]

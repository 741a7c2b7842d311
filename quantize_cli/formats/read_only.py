"""The base of codecs for formats that qz reads and never writes."""

from collections.abc import Iterator, Sequence

from quantize_cli.checkpoint.ranges import OpenFiles
from quantize_cli.numerics.blocks import Shape
from quantize_cli.numerics.decoder import Decoder
from quantize_cli.numerics.elements import Element
from quantize_cli.numerics.packing import Bytes
from quantize_cli.numerics.schemes import Method
from quantize_cli.numerics.tiling import See
from quantize_cli.weights.encoding import Band, Encoded, EncodedStack, Encoding, Parts, Solution
from quantize_cli.weights.reading import Reader, Reading


class ReadOnlyCodec:
    """No `Format` chooses such a codec, so nothing calls the half of `Codec` that writes."""

    @property
    def is_standard(self) -> bool:
        return True

    def open_codes(
        self, name: str, shape: Shape, encoding: Encoding, parts: Parts, reading: Reading
    ) -> Decoder | None:
        return None

    def rows(
        self, shape: Shape, encoding: Encoding, parts: Parts, start: int, wanted: Shape
    ) -> tuple[Encoding, Parts] | None:
        return None

    def offsets(self, band: Band) -> Sequence[int]:
        return ()

    def stack_capacity(self, band: Band) -> int:
        return 0

    def encode(
        self, band: Band, reader: Reader, see: See, method: Method, global_scale: float
    ) -> Iterator[Encoded]:
        raise NotImplementedError

    def move(self, band: Band, source: Decoder, see: See) -> Iterator[Encoded]:
        raise NotImplementedError

    def store(self, band: Band, solution: Solution) -> Sequence[bytes]:
        raise NotImplementedError

    def encode_stack(
        self, band: Band, values: Bytes, element: Element, method: Method, global_scale: float
    ) -> EncodedStack:
        raise NotImplementedError

    def decode_stack(self, band: Band, stack: Sequence[Parts], files: OpenFiles) -> Bytes:
        raise NotImplementedError

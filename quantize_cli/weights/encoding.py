"""How a quantized weight is stored, and what a format's codec must do."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from functools import lru_cache
from typing import NamedTuple, Protocol

from quantize_cli.checkpoint.ranges import OpenFiles
from quantize_cli.checkpoint.tensors import TensorInfo, TensorSpec
from quantize_cli.errors import CheckpointError
from quantize_cli.numerics.blocks import Block, Shape
from quantize_cli.numerics.decoder import Decoder
from quantize_cli.numerics.elements import BF16, F16, F32, Element
from quantize_cli.numerics.encoder import Survey
from quantize_cli.numerics.error_stats import ErrorStats
from quantize_cli.numerics.ggml.layouts import Packed
from quantize_cli.numerics.packing import Bytes
from quantize_cli.numerics.quantized import Quantized
from quantize_cli.numerics.schemes import Method, Scheme
from quantize_cli.numerics.tiling import Matrix, See, matrices
from quantize_cli.weights.reading import Reader, Reading

DENSE_ELEMENTS = {"F32": F32, "F16": F16, "BF16": BF16}
"""The dtypes that can be quantized."""
LONGEST_ROW = 1 << 22
"""The most values in a row, since a row is held in memory whole."""


class Activations(StrEnum):
    """How a layer's inputs are quantized."""

    INT4_TOKEN = "int4 token"
    INT8_TOKEN = "int8 token"
    FP8_TOKEN = "fp8 token"
    FP8_GROUP = "fp8 group 128"
    MXFP4 = "mxfp4"
    MXFP8 = "mxfp8"
    INT8_STATIC = "int8 tensor static"
    FP8_STATIC = "fp8 tensor static"
    NVFP4 = "fp4 tensor_group 16 static"

    @property
    def is_static(self) -> bool:
        """Whether it needs a calibrated scale. The others find theirs at run time, and add no tensors."""
        return self.endswith(" static")

    @property
    def is_hurt_by_outliers(self) -> bool:
        """FP8 is not, as it keeps its precision over a wide range."""
        return "fp8" not in self


class Part(StrEnum):
    VALUES = "values"
    """The only part of a dense tensor."""
    CODES = "codes"
    SCALES = "scales"
    ZERO_POINTS = "zero points"
    GLOBAL_SCALE = "global scale"
    SHAPE = "shape"
    GROUP_INDEX = "group index"


Parts = Mapping[Part, TensorInfo]
Solution = Quantized | Packed
"""What a calibrated method finds for a weight: `Packed` under a ggml block type."""


@dataclass(frozen=True, slots=True)
class Encoding:
    """A scheme, and how a checkpoint spells it."""

    scheme: Scheme
    codec: "Codec"
    dtype: str
    """The dense dtype that a loader rebuilds the weight in."""
    activations: Activations | None = None

    def __hash__(self) -> int:
        # Every tensor looks its encoding up several times, and hashing all the nested fields is slow.
        return hash((self.scheme.element.name, self.scheme.block.columns))

    @property
    def has_signed_scales(self) -> bool:
        """Whether a method may negate a scale, so that its block's peak takes the lowest code.

        Kernels for 16-bit activations only multiply by such scales. Those that quantize activations, or
        join the scales of whole tensors, may take them to be positive. At 8 bits there is nothing to gain.
        """
        scheme = self.scheme
        return (
            self.codec.name == "pack-quantized"
            and self.activations is None
            and scheme.symmetric
            and scheme.element.bits < 8
            and scheme.block.granularity in ("group", "channel")
        )


class Band(NamedTuple):
    """Whole rows of a weight's matrix view. Weights of one shape and encoding share these."""

    shape: Shape
    encoding: Encoding
    start: int
    axis: int
    matrices: Sequence[Matrix]
    survey: Survey = ()
    """If the band is part of one block, what was measured of all of it."""


class Encoded(NamedTuple):
    """The bytes that some of a band's values add to each stored tensor, in order."""

    parts: Sequence[memoryview | bytes]
    stats: ErrorStats
    """The errors of the band so far."""


class EncodedStack(NamedTuple):
    """Whole weights of one shape. It is valid until the next stack is encoded."""

    parts: Sequence[memoryview | bytes]
    """For each stored tensor, the bytes of one weight after another."""
    errors: Sequence[ErrorStats]


class Codec(Protocol):
    """One way to store a weight. It is frozen and hashable, and travels to a cluster."""

    @property
    def name(self) -> str: ...

    @property
    def is_standard(self) -> bool:
        """Whether any program but qz reads it."""

    @property
    def suffix(self) -> str:
        """What follows the weight's name in that of the tensor of codes."""

    @property
    def keeps_blocks(self) -> bool:
        """Whether its codes lie in the weight's order and the scheme's blocks, as far as a plan can tell."""

    def tensors(self, shape: Shape, encoding: Encoding) -> Mapping[Part, TensorSpec]:
        """The stored tensors, each named by what follows the weight's own name."""

    def offsets(self, band: Band) -> Sequence[int]:
        """The byte at which the band starts in each stored tensor."""

    def encode(
        self, band: Band, reader: Reader, see: See, method: Method, global_scale: float
    ) -> Iterator[Encoded]:
        """Quantize the band, run by run."""

    def move(self, band: Band, source: Decoder, see: See) -> Iterator[Encoded]:
        """Store the codes of another scheme, which this band's scheme holds, as they are."""

    def store(self, band: Band, solution: Solution) -> Sequence[bytes]:
        """The stored tensors of a whole weight that a calibrated method has solved."""

    def decode(self, name: str, shape: Shape, encoding: Encoding, parts: Parts, reading: Reading) -> Reader:
        """A reader of the stored weight's values, along the scheme's axis."""

    def open_codes(
        self, name: str, shape: Shape, encoding: Encoding, parts: Parts, reading: Reading
    ) -> Decoder | None:
        """The stored codes, scales and zero points. None if they do not follow the scheme's blocks."""

    def rows(
        self, shape: Shape, encoding: Encoding, parts: Parts, start: int, wanted: Shape
    ) -> tuple[Encoding, Parts] | None:
        """The matrix of shape `wanted` from position `start` on, if it is stored as one could be alone."""

    def stack_capacity(self, band: Band) -> int:
        """How many small weights `encode_stack` takes at once. Below 2, none are stacked, even to decode."""

    def encode_stack(
        self, band: Band, values: Bytes, element: Element, method: Method, global_scale: float
    ) -> EncodedStack:
        """Quantize each whole weight among `values`, to the bytes that `encode` would give."""

    def decode_stack(self, band: Band, stack: Sequence[Parts], files: OpenFiles) -> Bytes:
        """The F32 values of whole weights that have no global scale."""


@lru_cache(maxsize=1024)
def stored_suffixes(shape: Shape, encoding: Encoding) -> Mapping[Part, TensorSpec]:
    return encoding.codec.tensors(shape, encoding)


@lru_cache(maxsize=4096)
def stored_size(shape: Shape, encoding: Encoding) -> int:
    return sum(spec.size for spec in stored_suffixes(shape, encoding).values())


def stored_tensors(name: str, shape: Shape, encoding: Encoding) -> dict[Part, TensorSpec]:
    """The tensors that replace the dense tensor `name`."""
    suffixes = stored_suffixes(shape, encoding)
    return {part: TensorSpec(name + spec.name, spec.dtype, spec.shape) for part, spec in suffixes.items()}


def matrices_of(name: str, shape: Shape, block: Block) -> tuple[Matrix, ...]:
    found = matrices(shape, block)
    if found and found[0].columns > LONGEST_ROW:
        raise CheckpointError(
            f"{name}: under {block} it has rows of {found[0].columns:,} values, past the limit of "
            f"{LONGEST_ROW:,}; keep it, or use shorter blocks with --flat"
        )
    return found

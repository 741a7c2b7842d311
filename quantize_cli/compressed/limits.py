"""The terms in which each runtime's limits are written down."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

from quantize_cli.compressed.architectures import Architecture
from quantize_cli.compressed.encodings import Encoding, Format

PACKED_FORMATS = (Format.PACKED, Format.NVFP4, Format.MXFP4, Format.MXFP6)
"""Those that store `weight_packed` and no `weight`."""

Module = Literal["linear", "expert", "embedding"]


class Slicing(NamedTuple):
    """How vLLM cuts a layer."""

    split: str
    """What tensor parallelism divides: `rows`, `columns` or `none`."""
    is_key_value: bool
    is_followed: bool
    """Whether another layer's rows come after its own in a fused layer."""


@dataclass(frozen=True, slots=True)
class Use:
    """An encoding on one kind of layer."""

    encoding: Encoding
    module: Module
    slicing: Slicing
    needs_weight: bool
    rows: int
    columns: int
    architecture: Architecture

    @property
    def format(self) -> Format:
        return self.encoding.format

    @property
    def granularity(self) -> str:
        return self.encoding.scheme.block.granularity

    @property
    def is_unpackable(self) -> bool:
        """Whether this is one of the few layers of its architecture that crash transformers when packed."""
        return self.format in PACKED_FORMATS and self.needs_weight

    @property
    def is_expert(self) -> bool:
        return self.module == "expert"


@dataclass(frozen=True, slots=True)
class Limit:
    applies: Callable[[Use], object]
    reason: str
    """The cause, and what would work."""
    loads: Literal["no", "unknown"] = "no"
    silent: bool = False
    """Whether the runtime may go on with wrong weights instead of failing."""

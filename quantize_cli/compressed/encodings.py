"""The tensors that stand in for one quantized weight."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum
from functools import lru_cache

from quantize_cli.checkpoint.tensors import TensorSpec
from quantize_cli.numerics.blocks import Shape, ceil_divide
from quantize_cli.numerics.elements import BF16, E8M0, F16, F32, FP8_E4M3
from quantize_cli.numerics.packing import Packing
from quantize_cli.numerics.schemes import Scheme

DENSE_ELEMENTS = {"F32": F32, "F16": F16, "BF16": BF16}
"""The dtypes that can be quantized."""

# Loaders misread an MX scale that is labelled F8_E8M0.
SCALE_DTYPES = {F32: "F32", F16: "F16", BF16: "BF16", FP8_E4M3: "F8_E4M3", E8M0: "U8"}


class Format(StrEnum):
    PACKED = "pack-quantized"
    INT = "int-quantized"
    FLOAT = "float-quantized"
    NVFP4 = "nvfp4-pack-quantized"
    MXFP4 = "mxfp4-pack-quantized"
    MXFP6 = "mxfp6-pack-quantized"
    MXFP8 = "mxfp8-quantized"
    QZ = "qz-packed-v1"
    """Our own layout, for what compressed-tensors cannot hold."""


class Activations(StrEnum):
    """Dynamic quantization of a layer's inputs. It adds no tensors."""

    INT4_TOKEN = "int4 token"
    INT8_TOKEN = "int8 token"
    FP8_TOKEN = "fp8 token"
    FP8_GROUP = "fp8 group 128"
    MXFP4 = "mxfp4"
    MXFP8 = "mxfp8"


class Part(StrEnum):
    VALUES = "values"
    """The only part of a dense tensor."""
    CODES = "codes"
    SCALES = "scales"
    ZERO_POINTS = "zero points"
    GLOBAL_SCALE = "global scale"
    SHAPE = "shape"


@dataclass(frozen=True, slots=True)
class Encoding:
    """A scheme, and how a checkpoint spells it."""

    scheme: Scheme
    format: Format
    dtype: str
    """The dense dtype that a loader rebuilds the weight in."""
    activations: Activations | None = None

    def __hash__(self) -> int:
        # Every tensor looks its encoding up several times, and hashing all the nested fields is slow.
        return hash((self.scheme.element.name, self.scheme.block.columns))

    @property
    def packing(self) -> Packing:
        bits = self.scheme.element.bits
        if self.format == Format.INT:
            return Packing(8, twos_complement=True)
        return Packing(bits, {Format.PACKED: 32, Format.QZ: 1}.get(self.format, 8))

    @property
    def packs_zero_points(self) -> bool:
        """Whether zero points are a bit stream down the rows, rather than one integer each."""
        return self.format == Format.PACKED and self.scheme.block.granularity in ("group", "channel")


def stored_tensors(name: str, shape: Shape, encoding: Encoding) -> dict[Part, TensorSpec]:
    """The tensors that replace the dense tensor `name`."""
    return {
        part: TensorSpec(name + spec.name, spec.dtype, spec.shape)
        for part, spec in stored_suffixes(shape, encoding).items()
    }


@lru_cache(maxsize=1024)
def stored_suffixes(shape: Shape, encoding: Encoding) -> Mapping[Part, TensorSpec]:
    """As `stored_tensors`, with each name cut to what follows the dense tensor's name."""
    scheme = encoding.scheme
    blocks = scheme.block.scale_shape(shape)
    per_tensor = scheme.block.granularity == "tensor" and encoding.format != Format.QZ
    scale_shape = (1,) if per_tensor else blocks
    parts = {
        Part.CODES: _codes(shape, encoding),
        Part.SCALES: TensorSpec("_scale", SCALE_DTYPES[scheme.scale], scale_shape),
    }
    if not scheme.symmetric and encoding.packs_zero_points:
        words = ceil_divide(blocks[0] * scheme.element.bits, 32)
        parts[Part.ZERO_POINTS] = TensorSpec("_zero_point", "I32", (words, blocks[1]))
    elif not scheme.symmetric:
        dtype = "I8" if scheme.element.bits <= 8 else "I16"
        parts[Part.ZERO_POINTS] = TensorSpec("_zero_point", dtype, scale_shape)
    if scheme.has_global_scale:
        parts[Part.GLOBAL_SCALE] = TensorSpec("_global_scale", "F32", (1,))
    if encoding.format in (Format.PACKED, Format.QZ):
        parts[Part.SHAPE] = TensorSpec("_shape", "I64", (len(shape),))
    return parts


def _codes(shape: Shape, encoding: Encoding) -> TensorSpec:
    bits = encoding.scheme.element.bits
    match encoding.format:
        case Format.PACKED:
            return TensorSpec("_packed", "I32", (shape[0], ceil_divide(shape[1] * bits, 32)))
        case Format.NVFP4 | Format.MXFP4 | Format.MXFP6:
            return TensorSpec("_packed", "U8", (shape[0], ceil_divide(shape[1] * bits, 8)))
        case Format.INT:
            return TensorSpec("", "I8", shape)
        case Format.FLOAT | Format.MXFP8:
            return TensorSpec("", "F8_E4M3", shape)
        case Format.QZ:
            return TensorSpec("_codes", "U8", (ceil_divide(math.prod(shape) * bits, 8),))

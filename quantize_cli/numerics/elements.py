"""Number grids, for codes and for scales alike."""

from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np

from quantize_cli.errors import InvalidBitsError

INTEGER_WIDTHS = range(2, 17)


@dataclass(frozen=True, slots=True)
class Element:
    """A grid of numbers. Values round to it half to even, and saturate at its ends."""

    name: str
    bits: int
    smallest: float
    largest: float
    dtype_name: str
    mantissa_bits: int | None = None
    """None for integers."""
    smallest_normal_exponent: int = 0

    @staticmethod
    def integer(bits: int) -> "Element":
        """The signed integers of `bits` bits."""
        if not isinstance(bits, Integral) or bits not in INTEGER_WIDTHS:
            raise InvalidBitsError(f"integers take 2 to 16 bits, not {bits!r}")
        return ELEMENTS[f"int{bits}"]

    @property
    def dtype(self) -> np.dtype[Any]:
        """The numpy type that holds one unpacked element."""
        # This import takes up to a second, so the commands work on bit patterns and never come here.
        import ml_dtypes

        return np.dtype(getattr(ml_dtypes, self.dtype_name, self.dtype_name))

    @property
    def is_integer(self) -> bool:
        return self.mantissa_bits is None

    @property
    def smallest_positive(self) -> float:
        return 2.0 ** (self.smallest_normal_exponent - (self.mantissa_bits or 0))

    @property
    def smallest_scale(self) -> float:
        """The smallest positive value whose reciprocal F32 holds."""
        return max(self.smallest_positive, 2.0**-126)

    def __hash__(self) -> int:
        return hash(self.name)

    def __repr__(self) -> str:
        return self.name


def _integers(bits: int) -> Element:
    half = 2 ** (bits - 1)
    return Element(f"int{bits}", bits, -half, half - 1, "int8" if bits <= 8 else "int16")


def _floats(name: str, bits: int, largest: float, dtype: str, mantissa_bits: int, exponent: int) -> Element:
    return Element(name, bits, -largest, largest, dtype, mantissa_bits, exponent)


F32 = _floats("f32", 32, 2.0**128 - 2.0**104, "float32", 23, -126)
F16 = _floats("f16", 16, 65504.0, "float16", 10, -14)
BF16 = _floats("bf16", 16, 2.0**128 - 2.0**120, "bfloat16", 7, -126)
FP8_E4M3 = _floats("fp8_e4m3", 8, 448.0, "float8_e4m3fn", 3, -6)
FP8_E5M2 = _floats("fp8_e5m2", 8, 57344.0, "float8_e5m2", 2, -14)
FP6_E2M3 = _floats("fp6_e2m3", 6, 7.5, "float6_e2m3fn", 3, 0)
FP4_E2M1 = _floats("fp4_e2m1", 4, 6.0, "float4_e2m1fn", 1, 0)
E8M0 = Element("e8m0", 8, 2.0**-127, 2.0**127, "float8_e8m0fnu", 0, -127)

CODE_ELEMENTS = (*map(_integers, INTEGER_WIDTHS), FP8_E4M3, FP8_E5M2, FP6_E2M3, FP4_E2M1)
SCALE_ELEMENTS = (F32, F16, BF16, FP8_E4M3, E8M0)
ELEMENTS = {element.name: element for element in CODE_ELEMENTS + SCALE_ELEMENTS}

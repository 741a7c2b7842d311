"""Number grids, for codes and for scales alike."""

from dataclasses import dataclass
from numbers import Integral
from typing import Any

import ml_dtypes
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
    dtype: np.dtype[Any]
    """The numpy type that holds one unpacked element."""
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
    def is_integer(self) -> bool:
        return self.mantissa_bits is None

    @property
    def smallest_positive(self) -> float:
        return 2.0 ** (self.smallest_normal_exponent - (self.mantissa_bits or 0))

    def __hash__(self) -> int:
        return hash(self.name)

    def __repr__(self) -> str:
        return self.name


def _integers(bits: int) -> Element:
    half = 2 ** (bits - 1)
    return Element(f"int{bits}", bits, -half, half - 1, np.dtype(np.int8 if bits <= 8 else np.int16))


def _floats(name: str, dtype: Any) -> Element:
    facts = ml_dtypes.finfo(dtype)
    return Element(
        name, facts.bits, float(facts.min), float(facts.max), np.dtype(dtype), facts.nmant, facts.minexp
    )


F32 = _floats("f32", np.float32)
F16 = _floats("f16", np.float16)
BF16 = _floats("bf16", ml_dtypes.bfloat16)
FP8_E4M3 = _floats("fp8_e4m3", ml_dtypes.float8_e4m3fn)
FP8_E5M2 = _floats("fp8_e5m2", ml_dtypes.float8_e5m2)
FP6_E2M3 = _floats("fp6_e2m3", ml_dtypes.float6_e2m3fn)
FP4_E2M1 = _floats("fp4_e2m1", ml_dtypes.float4_e2m1fn)
E8M0 = _floats("e8m0", ml_dtypes.float8_e8m0fnu)

CODE_ELEMENTS = (*map(_integers, INTEGER_WIDTHS), FP8_E4M3, FP8_E5M2, FP6_E2M3, FP4_E2M1)
SCALE_ELEMENTS = (F32, F16, BF16, FP8_E4M3, E8M0)
ELEMENTS = {element.name: element for element in CODE_ELEMENTS + SCALE_ELEMENTS}

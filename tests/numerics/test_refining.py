import dataclasses

import numpy as np
import pytest
from hypothesis import given

from quantize_cli import (
    Block,
    InputError,
    InvalidBitsError,
    InvalidValueError,
    LengthMismatchError,
    Scheme,
    dequantize,
    fewest_bits,
    quantize,
    refit_scales,
)
from tests.support.arrays import arrays_and_schemes, random_values, same_bits, seeded


def errors(quantized, array):
    return np.abs(dequantize(quantized).astype(np.float64) - array.astype(np.float64)).ravel()


@seeded(300)
@given(arrays_and_schemes())
def test_refitting_keeps_the_codes_and_never_raises_the_error(case):
    array, scheme = case
    before = quantize(array, scheme, "minmax")
    after = refit_scales(before, array)
    f32_rounding = 2**-22 * np.linalg.norm(array.astype(np.float64).ravel())
    assert same_bits(after.codes, before.codes)
    assert (after.scales.astype(np.float64) > 0).all()
    assert np.linalg.norm(errors(after, array)) <= np.linalg.norm(errors(before, array)) + f32_rounding


def test_refitted_scales_are_the_least_squares_solution():
    array = random_values(0, (3, 50))
    quantized = quantize(array, Scheme.named("int3", Block.channel(), symmetric=False))
    spoiled = dataclasses.replace(quantized, scales=quantized.scales * 3)
    steps = quantized.unpacked_codes().astype(np.float64) - quantized.zero_points
    expected = [np.linalg.lstsq(row[:, None], target)[0] for row, target in zip(steps, array, strict=True)]
    np.testing.assert_allclose(refit_scales(spoiled, array).scales, expected, rtol=1e-6)


def test_refitting_refuses_another_array_size_and_nan():
    with pytest.raises(LengthMismatchError, match="size of 4, but it is 5"):
        refit_scales(quantize(np.ones(4)), np.ones(5))
    with pytest.raises(InvalidValueError, match="NaN"):
        refit_scales(quantize(np.ones(2)), [1, np.nan])


@pytest.mark.parametrize("bound", [{"max_abs_error": 1e-2}, {"max_abs_error": 1e-5}, {"min_sqnr": 31.0}])
def test_fewest_bits_meets_the_bound_and_one_bit_less_does_not(bound):
    array, block = random_values(0, (16, 256)), Block.group(32)

    def meets(quantized):
        error = errors(quantized, array)
        sqnr = 20 * np.log10(np.linalg.norm(array) / np.linalg.norm(error))
        return error.max() <= bound.get("max_abs_error", np.inf) and sqnr >= bound.get("min_sqnr", 0)

    found = fewest_bits(array, block, **bound)
    assert meets(found)
    assert not meets(quantize(array, Scheme.named(f"int{found.scheme.element.bits - 1}", block)))


def test_fewest_bits_refuses_a_bound_that_is_absent_or_out_of_reach():
    array = random_values(0, 100)
    with pytest.raises(InvalidBitsError, match="16 bits give"):
        fewest_bits(array, Block.tensor(), min_sqnr=200)
    with pytest.raises(InputError, match="give max_abs_error"):
        fewest_bits(array, Block.tensor())
    with pytest.raises(InputError, match="NaN"):
        fewest_bits(array, Block.tensor(), max_abs_error=np.nan)

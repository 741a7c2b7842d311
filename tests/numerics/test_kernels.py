"""The compiled kernels equal the numpy reference, bit for bit."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from quantize_cli import Block, Element, Scheme, dequantize, quantize
from quantize_cli.numerics import reference
from quantize_cli.numerics.elements import CODE_ELEMENTS, ELEMENTS
from quantize_cli.numerics.packing import Packing, pack, unpack
from tests.support.arrays import DTYPES, arrays_and_schemes, random_values, same_bits, seeded

methods = st.sampled_from(["minmax", "search"])


def assert_equals_reference(array, scheme, method):
    actual, expected = quantize(array, scheme, method), reference.quantize(array, scheme, method)
    assert same_bits(actual.scales, expected.scales)
    assert same_bits(actual.zero_points, expected.zero_points)
    assert same_bits(actual.codes, expected.codes)
    assert actual.global_scale == expected.global_scale
    rebuilt = reference.dequantize(expected)
    for dtype in DTYPES:
        assert same_bits(dequantize(actual, np.empty(array.shape, dtype)), rebuilt.astype(dtype))


@seeded(1200)
@given(arrays_and_schemes(), methods)
def test_any_array_and_scheme_gives_the_reference_result(case, method):
    assert_equals_reference(*case, method)


@pytest.mark.parametrize("method", ["minmax", "search"])
@pytest.mark.parametrize(
    ("shape", "block"),
    [
        ((700, 1001), Block.group(128)),
        ((2101, 1001), Block.group(128)),
        ((350, 1001), Block.grid(101, 128)),
        ((2101, 1001), Block.grid(101, 128)),
        ((700, 1001), Block.tensor()),
        ((70, 4099), Block.grid(3, 50)),
        ((2101, 1001), Block.tensor()),
        ((701, 1001), Block.flat(100)),
    ],
    ids=str,
)
def test_arrays_of_many_tiles_give_the_reference_result(shape, block, method):
    scheme = Scheme.named("int3", block, symmetric=False, scale="bf16")
    assert_equals_reference(random_values(1, shape, kind="outliers"), scheme, method)


@pytest.mark.parametrize("magnitude", [1e-42, 1e-37, 1e-30, 1e25, 1e36])
@pytest.mark.parametrize("name", ["int4", "int16", "fp8", "nvfp4", "mxfp4"])
def test_extreme_magnitudes_give_the_reference_result(name, magnitude):
    array, scheme = random_values(2, (5, 96), magnitude=magnitude), Scheme.named(name)
    actual, expected = quantize(array, scheme), reference.quantize(array, scheme, "search")
    assert same_bits(dequantize(actual), reference.dequantize(expected))
    assert np.isfinite(dequantize(actual)).all()


@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_every_finite_16_bit_value_is_read_exactly(dtype):
    values = np.arange(2**16, dtype=np.uint16).view(dtype)
    with np.errstate(invalid="ignore"):
        values = values[np.abs(values.astype(np.float32)) < 1e37]
    scheme = Scheme.named("int16", Block.group(1))
    assert same_bits(quantize(values, scheme).scales, quantize(values.astype(np.float32), scheme).scales)


@seeded(400)
@given(st.sampled_from(CODE_ELEMENTS), st.sampled_from([1, 8, 32]), st.integers(1, 5), st.integers(1, 150))
def test_packing_gives_the_reference_stream(element, alignment, rows, columns):
    packing = Packing(element.bits, alignment)
    patterns = np.random.default_rng(columns).integers(0, 2**element.bits, (rows, columns)).astype(np.uint16)
    if element.is_integer:
        codes = (patterns.astype(np.int32) - 2 ** (element.bits - 1)).astype(element.dtype)
    else:
        codes = patterns.astype(np.uint8).view(element.dtype)
    packed = pack(patterns, packing)
    assert same_bits(packed, reference.pack(codes, element, packing))
    assert same_bits(unpack(packed, rows, columns, packing), patterns)
    assert same_bits(reference.unpack(packed, rows, columns, element, packing), codes)


@pytest.mark.parametrize(
    ("bits", "codes", "words"),
    [
        (4, [7, -8, 0, 1, -1, 5, -3, 2], [0xA5D7980F]),
        (3, [3, 3, 3, 3, 3, 3, 3, 3, 3, -4, 1, 2], [0x47FFFFFF, 0x0000000D]),
    ],
)
def test_integers_pack_as_offset_codes_lowest_bit_first(bits, codes, words):
    packed = reference.pack(np.array([codes], np.int8), Element.integer(bits), Packing(bits, 32))
    assert packed.view("<u4").tolist() == words


def test_plain_int8_is_twos_complement():
    packing, codes = Packing(8, twos_complement=True), np.array([[-128, -1, 0, 127]], np.int8)
    assert pack((codes + np.int16(128)).astype(np.uint16), packing).tobytes() == codes.tobytes()
    assert reference.pack(codes, ELEMENTS["int8"], packing).tobytes() == codes.tobytes()

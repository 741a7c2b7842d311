import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from quantize_cli import Block, LengthMismatchError, Scheme, dequantize, dot, matvec, quantize
from tests.support.arrays import arrays_and_schemes, random_values, same_bits, seeded

matrices = st.builds(random_values, st.integers(0, 99), st.tuples(st.integers(1, 60), st.integers(1, 300)))


def assert_within_rounding(actual, dense, other, product):
    dense, other = dense.astype(np.float64), other.astype(np.float64)
    assert np.all(np.abs(actual - product(dense, other)) <= 1e-5 * product(np.abs(dense), np.abs(other)))


@seeded(400)
@given(arrays_and_schemes(matrices))
def test_matvec_equals_dequantize_then_multiply(case):
    quantized, vector = quantize(*case), random_values(1, case[0].shape[1], magnitude=1)
    assert_within_rounding(matvec(quantized, vector), dequantize(quantized), vector, np.matmul)


@seeded(300)
@given(arrays_and_schemes())
def test_dot_equals_dequantize_then_multiply(case):
    quantized, other = quantize(*case), random_values(1, case[0].shape, magnitude=1)
    assert_within_rounding(dot(quantized, other), dequantize(quantized), other, np.vdot)
    assert dot(quantized, other.ravel()) == dot(quantized, other)


@pytest.mark.parametrize(
    "block", [Block.group(128), Block.grid(100, 7), Block.flat(100), Block.channel(1)], ids=str
)
def test_a_large_product_makes_no_dense_copy_and_ignores_the_thread_count(block):
    quantized = quantize(random_values(0, (3001, 3001)), Scheme.named("int5", block), "minmax")
    vector = random_values(1, 3001)
    alone = matvec(quantized, vector, threads=1)
    tracemalloc.start()
    together = matvec(quantized, vector, threads=2)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < quantized.size
    assert same_bits(alone, together)
    assert_within_rounding(together, dequantize(quantized), vector, np.matmul)


def test_empty_products_are_zero():
    assert matvec(quantize(np.empty((3, 0))), []).tolist() == [0, 0, 0]
    assert dot(quantize([]), []) == 0


@pytest.mark.parametrize(
    ("product", "shape", "other", "message"),
    [
        (matvec, (4, 8), (7,), "size of 8, but it is 7"),
        (matvec, (4, 8), (2, 4), r"shape of \(8,\)"),
        (matvec, (8,), (8,), "2 dimensions, but it has 1"),
        (dot, (4, 8), (33,), "size of 32, but it is 33"),
        (dot, (4, 8), (8, 4), r"shape of \(4, 8\)"),
    ],
)
def test_operands_of_the_wrong_size_are_refused(product, shape, other, message):
    with pytest.raises(LengthMismatchError, match=message):
        product(quantize(np.ones(shape)), np.ones(other))

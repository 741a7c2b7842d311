"""Hypothesis strategies for arrays and schemes."""

import ml_dtypes
import numpy as np
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

from quantize_cli import Block, Scheme
from quantize_cli.numerics.elements import CODE_ELEMENTS, SCALE_ELEMENTS

DTYPES = (np.float32, np.float16, ml_dtypes.bfloat16)


def seeded(examples):
    return settings(
        max_examples=examples,
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )


def random_values(seed, shape, dtype=np.float32, kind="bell", magnitude=0.02):
    random = np.random.default_rng(seed)
    makers = {
        "bell": lambda: random.standard_normal(shape),
        "outliers": lambda: np.clip(random.standard_t(2, shape), -50, 50),
        "one-sided": lambda: 1 + random.random(shape),
        "negative": lambda: -random.random(shape),
        "sparse": lambda: random.standard_normal(shape) * (random.random(shape) < 0.05),
        "ties": lambda: random.integers(-16, 17, shape) / 2,
        "constant": lambda: np.full(shape, 0.7),
        "zeros": lambda: np.zeros(shape),
    }
    return np.asarray(makers[kind]() * magnitude).astype(dtype)


shapes = st.one_of(
    st.tuples(st.integers(1, 40), st.integers(1, 300)),
    st.lists(st.integers(1, 9), max_size=4).map(tuple),
    st.tuples(st.integers(1, 9000)),
)
arrays = st.builds(
    random_values,
    st.integers(0, 2**32),
    shapes,
    st.sampled_from(DTYPES),
    st.sampled_from(
        ["bell", "bell", "outliers", "one-sided", "negative", "sparse", "ties", "constant", "zeros"]
    ),
    st.sampled_from([0.02, 1.0, 1e-5, 300.0]),
)


def blocks(rank):
    axes = st.integers(-max(rank, 1), max(rank, 1) - 1)
    sizes = st.sampled_from([1, 2, 3, 7, 16, 17, 32, 48, 64, 128, 1000])
    return st.one_of(
        st.builds(Block.group, sizes, axes),
        st.builds(Block.channel, axes),
        st.builds(Block.grid, sizes, sizes, axes),
        st.builds(Block.flat, sizes),
        st.just(Block.tensor()),
    )


@st.composite
def arrays_and_schemes(draw, arrays=arrays, elements=CODE_ELEMENTS, scales=SCALE_ELEMENTS):
    array, element = draw(arrays), draw(st.sampled_from(elements))
    symmetric = not element.is_integer or draw(st.booleans())
    return array, Scheme(element, draw(blocks(array.ndim)), symmetric, draw(st.sampled_from(scales)))


def same_bits(left, right):
    if left is None or right is None:
        return left is right
    return left.dtype == right.dtype and left.shape == right.shape and left.tobytes() == right.tobytes()

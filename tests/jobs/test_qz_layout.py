"""What `--runtime qz` stores can be decoded from its manual page alone."""

import re
from pathlib import Path

import numpy as np
import pytest

from quantize_cli import (
    Block,
    Options,
    Scheme,
    dequantize_checkpoint,
    inspect_checkpoint,
    quantize_checkpoint,
    validate_checkpoint,
)
from quantize_cli.numerics import reference
from tests.support.arrays import random_values, same_bits
from tests.support.checkpoints import NUMPY_DTYPES, read_tensors, write_tensors

BF16 = NUMPY_DTYPES["BF16"]
MANUAL = Path(__file__).parents[2] / "docs" / "qz-layout.md"
SMALL = {"stem.conv.weight": (5, 3, 7, 7), "body.fc.weight": (37, 101), "body.mixer.kernel": (3, 11, 13)}
LARGE = {"body.fc.weight": (2203, 2051)}


def named(name, block=None, scale=None, symmetric=True):
    usual = "f32" if Scheme.named(name).element.bits > 8 else "bf16"
    return Scheme.named(name, block, scale=scale or usual, symmetric=symmetric)


@pytest.fixture(scope="module")
def decode():
    namespace = {}
    exec(re.search(r"```python\n(.*?)```", MANUAL.read_text(encoding="utf-8"), re.DOTALL)[1], namespace)
    return namespace["decode"]


@pytest.mark.parametrize(
    ("shapes", "flags", "scheme"),
    [
        *((SMALL, {"group": 10}, named(f"int{bits}", Block.group(10))) for bits in range(2, 17)),
        (SMALL, {"scale_dtype": "bf16"}, named("fp8_e5m2", scale="bf16")),
        (SMALL, {"flat": 50, "scale_dtype": "f16"}, named("fp8", Block.flat(50), "f16")),
        (SMALL, {"flat": 7, "asymmetric": True}, named("int11", Block.flat(7), symmetric=False)),
        (
            SMALL,
            {"block": "4x9", "axis": 1, "asymmetric": True},
            named("int5", Block.grid(4, 9, 1), symmetric=False),
        ),
        (SMALL, {"axis": -1}, named("int8", Block.channel(-1))),
        (SMALL, {"granularity": "tensor"}, named("int13", Block.tensor())),
        (SMALL, {}, Scheme.named("nvfp4")),
        (SMALL, {}, Scheme.named("mxfp8")),
        (LARGE, {"flat": 100, "asymmetric": True}, named("int3", Block.flat(100), symmetric=False)),
        (LARGE, {"block": "50x64", "axis": 1}, named("int9", Block.grid(50, 64, 1))),
    ],
    ids=lambda value: str(value) if isinstance(value, Scheme) else "",
)
def test_every_command_agrees_with_the_manual_and_the_reference(tmp_path, decode, shapes, flags, scheme):
    weights = {name: random_values(0, shape, BF16) for name, shape in shapes.items()}
    source, out = write_tensors(tmp_path / "model", weights), tmp_path / "out"
    quantize_checkpoint(source, out, Options(scheme=str(scheme).split()[0], runtime="qz", **flags))
    assert validate_checkpoint(out).faults == ()
    assert {tensor.name: tensor.shape for tensor in inspect_checkpoint(out).tensors} == shapes
    dequantize_checkpoint(out, tmp_path / "dense")
    dense = read_tensors(tmp_path / "dense")
    for name, weight in weights.items():
        expected = reference.dequantize(reference.quantize(weight, scheme, "search"))
        assert np.array_equal(decode(out, name), expected)
        assert same_bits(dense[name], expected.astype(BF16))


def test_a_source_quantized_along_one_axis_is_read_rightly_along_another(tmp_path, decode):
    weights = {name: random_values(0, shape, BF16) for name, shape in SMALL.items()}
    source, first, second = (
        write_tensors(tmp_path / "model", weights),
        tmp_path / "first",
        tmp_path / "second",
    )
    quantize_checkpoint(source, first, Options(scheme="int12", axis=1, runtime="qz"))
    quantize_checkpoint(first, second, Options(scheme="int9", axis=-1, runtime="qz"))
    assert validate_checkpoint(second).faults == ()
    for name in weights:
        expected = reference.quantize(decode(first, name), named("int9", Block.channel(-1)), "search")
        assert np.array_equal(decode(second, name), reference.dequantize(expected))


def test_long_rows_are_gathered_rightly_along_the_last_axis(tmp_path, decode):
    weight = random_values(0, (120, 50_000), BF16)
    source, out = write_tensors(tmp_path / "model", {"fc.weight": weight}), tmp_path / "out"
    quantize_checkpoint(source, out, Options(scheme="int2", axis=1, group=64, method="minmax", runtime="qz"))
    expected = reference.quantize(weight, named("int2", Block.group(64, 1)), "minmax")
    assert same_bits(read_tensors(out)["fc.weight_codes"], expected.codes)

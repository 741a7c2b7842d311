import json
import os
from pathlib import Path

import numpy as np
import pytest
import safetensors
from hypothesis import given
from hypothesis import strategies as st

from quantize_cli import CheckpointError
from quantize_cli.checkpoint import headers
from quantize_cli.checkpoint.headers import BATCH_TENSORS, CROWDED_TENSORS, parse_header, read_header
from tests.support.arrays import seeded
from tests.support.checkpoints import NUMPY_DTYPES, write_file, write_raw

LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 269060552\n"


def entry(dtype="F32", shape=(2,), offsets=(0, 8)):
    return {"dtype": dtype, "shape": shape, "data_offsets": offsets}


def refusal(path):
    with pytest.raises(CheckpointError) as caught:
        read_header(path)
    assert str(path) in str(caught.value)
    return str(caught.value)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def test_every_dtype_is_found_at_the_bytes_where_the_library_put_it(path):
    arrays = {name: np.arange(1, 7).reshape(2, 3).astype(dtype) for name, dtype in NUMPY_DTYPES.items()}
    header = read_header(write_file(path, arrays, {"format": "pt", "note": "{braces}"}))
    contents = path.read_bytes()
    assert {tensor.name: contents[tensor.start : tensor.stop] for tensor in header.tensors} == {
        name: array.tobytes() for name, array in arrays.items()
    }
    assert all(tensor.dtype == tensor.name and tensor.shape == (2, 3) for tensor in header.tensors)
    assert header.metadata == {"format": "pt", "note": "{braces}"}


def test_tensors_come_in_the_order_of_their_bytes_with_scalars_and_empty_ones(path):
    header = {
        "last": entry("F4", [2, 4], [4, 8]),
        "empty": entry("F16", [0, 3], [4, 4]),
        "scalar": entry("F32", [], [0, 4]),
        "__metadata__": None,
    }
    tensors = read_header(write_raw(path, header, bytes(8))).tensors
    assert [(tensor.name, tensor.size) for tensor in tensors] == [("scalar", 4), ("empty", 0), ("last", 4)]


def test_a_truncated_file_is_refused_with_both_sizes(path):
    whole = write_file(path, {"a": np.zeros(1000, np.float32)}).stat().st_size
    os.truncate(path, 2000)
    assert f"truncated: it has 2,000 bytes, and its header describes {whole:,}" in refusal(path)


def test_a_file_cut_at_any_length_is_called_truncated(path):
    for size in reversed(range(write_file(path, {"a": np.zeros(2, np.float32)}).stat().st_size)):
        os.truncate(path, size)
        assert "truncated" in refusal(path)


@pytest.mark.parametrize(
    ("contents", "advice"),
    [
        (LFS_POINTER, "git lfs pull"),
        (LFS_POINTER.replace(b"\n", b"\r\n"), "git lfs pull"),
        (b"PK\x03\x04" + bytes(100), "never unpickles"),
        (b"\x80\x02\x8a\x0a" + bytes(100), "never unpickles"),
        (b"GGUF" + bytes(100), "GGUF"),
        (b"<!DOCTYPE html><html></html>", "web page"),
        (b"just some text, and more of it", "not a valid safetensors file"),
    ],
)
def test_another_kind_of_file_is_named_for_what_it_is(path, contents, advice):
    path.write_bytes(contents)
    assert advice in refusal(path)


@pytest.mark.parametrize(
    "faulty",
    [
        entry(dtype="F99", offsets=[8, 16]),
        entry(offsets=[12, 20]),
        entry(offsets=[4, 12]),
        entry(offsets=[16, 8]),
        entry(shape=[3], offsets=[8, 16]),
        entry(shape=[-2], offsets=[8, 16]),
        entry(shape=[2.0], offsets=[8, 16]),
        entry(shape=[2**62, 2**62], offsets=[8, 16]),
        entry("F4", [17], [8, 16]),
        entry(shape=[1] * 40 + [2], offsets=[8, 16]),
        {"dtype": "F32", "shape": [2]},
        None,
    ],
)
def test_a_faulty_entry_is_refused_by_its_tensors_name(path, faulty):
    assert "the.culprit" in refusal(write_raw(path, {"good": entry(), "the.culprit": faulty}, bytes(16)))


@pytest.mark.parametrize(
    "header", [b"", b"[]", b"{", b'{"\xff": 1}', b'{"__metadata__": {"a": 1}}', b'{"a":' + b"[" * 100_000]
)
def test_a_header_that_is_not_a_table_of_entries_is_refused(path, header):
    assert "is damaged" in refusal(write_raw(path, header))


def test_bytes_after_the_last_tensor_are_refused(path):
    assert "stray bytes" in refusal(write_raw(path, {"a": entry()}, bytes(9)))


@pytest.mark.parametrize("second_spelling", ['"a.b"', r'"a\u002eb"'])
def test_a_name_listed_twice_is_refused_although_the_library_takes_the_last(path, second_spelling):
    header = f'{{"a.b": {json.dumps(entry("I32"))}, {second_spelling}: {json.dumps(entry())}}}'
    write_raw(path, header.encode(), bytes(8))
    assert safetensors.safe_open(path, "numpy").keys() == ["a.b"]
    assert "lists a.b more than once" in refusal(path)


def test_braces_in_names_are_not_taken_for_repeats(path):
    assert read_header(write_raw(path, {"{a}": entry()}, bytes(8))).tensors[0].name == "{a}"


@pytest.mark.parametrize("others", [0, 10_000])
def test_the_library_checks_headers_of_any_length_but_our_errors_come_first(path, others):
    header = {"a": entry()} | {f"empty{number}": entry(shape=[0], offsets=[0, 0]) for number in range(others)}
    text = json.dumps(header).encode()
    assert len(read_header(write_raw(path, text, bytes(8))).tensors) == others + 1
    assert "truncated" in refusal(write_raw(path, text, bytes(7)))
    two_dtypes = text.replace(b'"dtype"', b'"dtype": "I32", "dtype"', 1)
    assert "safetensors refuses it" in refusal(write_raw(path, two_dtypes, bytes(8)))


@pytest.mark.parametrize("metadata", [None, {"format": "pt", "note": 'a "b" \u00e9'}])
def test_only_a_crowded_header_that_is_canonical_is_spared_the_library(path, monkeypatch, metadata):
    count = max(CROWDED_TENSORS, BATCH_TENSORS + 1)
    write_file(path, {f"{number}": np.ones(1, np.float32) for number in range(count)}, metadata)
    monkeypatch.setattr(headers, "_ask_library", lambda _: "it was asked")
    assert len(read_header(path).tensors) == count
    contents = path.read_bytes()
    text = contents[8 : -4 * count]
    before, _, after = text.rpartition(b'"dtype"')
    assert "it was asked" in refusal(
        write_raw(path, before + b'"dtype":"I32","dtype"' + after, bytes(4 * count))
    )
    assert "it was asked" in refusal(write_file(path, {"few": np.ones(1, np.float32)}))


@seeded(1500)
@given(st.data())
def test_the_library_takes_whatever_counts_as_canonical(data):
    text = b'{"__metadata__":{"a":"b"},"x":{"dtype":"F16","shape":[2,1],"data_offsets":[0,4]},'
    text += b'"y":{"dtype":"U8","shape":[],"data_offsets":[4,5]}}  '
    overflowing = b'"z":{"dtype":"U8","shape":[4611686018427387904,8,0],"data_offsets":[0,0]},'
    pieces = [
        b"",
        b" ",
        b"\0",
        b"\xff",
        b"\\ud800",
        b"-",
        b"0",
        b".0",
        b'"a":"c",',
        b'"shape":[2],',
        overflowing,
    ]
    start = data.draw(st.integers(0, len(text)))
    text = text[:start] + data.draw(st.sampled_from(pieces)) + text[start + data.draw(st.integers(0, 1)) :]
    contents = len(text).to_bytes(8, "little") + text + bytes(5)
    try:
        header = parse_header(lambda first, count: contents[first:][:count], len(contents), Path(), "here")
    except CheckpointError:
        return
    if header.is_canonical:
        assert {name for name, _ in safetensors.deserialize(contents)} == {one.name for one in header.tensors}


def test_an_empty_tensor_or_a_rare_dtype_is_left_to_the_library(path):
    for array, is_canonical in (
        (np.ones(2, "f4"), True),
        (np.ones(0, "f4"), False),
        (np.ones(2, "u2"), False),
    ):
        assert read_header(write_file(path, {"a": array})).is_canonical == is_canonical

"""Damaged headers, indexes and configs give a result or a clear error, whatever the command."""

import json
import shutil
import tempfile
from pathlib import Path

import pytest
import safetensors
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.checkpoints import INDEX_NAME, write_llama, write_raw
from tests.support.cli import run_qz

PLAUSIBLE = [
    "",
    "F32",
    "BF16",
    "F4",
    "I32",
    "llama",
    "gpt2",
    "fp8",
    "re:(",
    "group",
    "block",
    "a\0",
    "\ud800",
]
NUMBERS = [-1, 0, 1, 3, 32, 2**31, 2**63, 10**30, 0.5, float("inf"), float("nan")]
VALUES = st.recursive(
    st.sampled_from([None, True, False, *NUMBERS, *PLAUSIBLE]) | st.text(max_size=6),
    lambda values: (
        st.lists(values, max_size=3) | st.dictionaries(st.sampled_from(PLAUSIBLE), values, max_size=2)
    ),
    max_leaves=4,
)
UNSET_KEYS = [
    *("quantization_config", "compression_config", "text_config", "torch_dtype", "head_dim", "auto_map"),
    *("num_nextn_predict_layers", "num_local_experts", "transformers_weights", "is_encoder_decoder"),
]
"""Keys that qz may read, and that the small model's config lacks."""


def places_in(value):
    """Each (container, key) of a document."""
    keys = value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    return [place for key in keys for place in [(value, key), *places_in(value[key])]]


def damage_values(data, text, extra_keys):
    document = json.loads(text)
    container, key = data.draw(st.sampled_from(places_in(document) + [(document, key) for key in extra_keys]))
    edit = data.draw(st.sampled_from(["replace", "replace", "remove", "rename"]))
    if edit == "replace" or (isinstance(container, dict) and key not in container):
        container[key] = data.draw(VALUES)
    elif edit == "rename" and isinstance(container, dict):
        container[data.draw(st.sampled_from([*container, ".weight", *PLAUSIBLE]))] = container.pop(key)
    else:
        del container[key]
    return json.dumps(document).encode()


def damage_bytes(data, text):
    start = data.draw(st.integers(0, len(text) - 1))
    length = data.draw(st.sampled_from([0, 1, 8, len(text)]))
    return (
        text[:start]
        + data.draw(st.binary(max_size=2) | st.sampled_from([b"9", b"{", b'"']))
        + text[start + length :]
    )


def damage(data, folder, part):
    path = (
        folder / part
        if part != "header"
        else data.draw(st.sampled_from(sorted(folder.glob("*.safetensors"))))
    )
    contents = path.read_bytes()
    end = 8 + int.from_bytes(contents[:8], "little") if part == "header" else len(contents)
    if data.draw(st.integers(0, 3)) == 0:
        path.write_bytes(damage_bytes(data, contents[:end]) + contents[end:])
    elif part == "header":
        write_raw(path, damage_values(data, contents[8:end], ()), contents[end:])
    else:
        path.write_bytes(damage_values(data, contents, UNSET_KEYS if part == "config.json" else ()))


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    plain = write_llama(folder / "plain", hidden=32, intermediate=64, layers=1, vocabulary=40, shards=2)
    assert run_qz("quantize", plain, "-o", folder / "quantized", "--max-shard-size", "8KB").status == 0
    return folder


@pytest.mark.parametrize("part", ["header", INDEX_NAME, "config.json"])
@pytest.mark.parametrize("kind", ["plain", "quantized"])
@settings(max_examples=20, derandomize=True, deadline=None)
@given(data=st.data())
def test_every_command_gives_a_result_or_a_clear_error(models, kind, part, data):
    with tempfile.TemporaryDirectory(dir=models) as scratch:
        model = shutil.copytree(models / kind, Path(scratch, "model"))
        damage(data, model, part)
        for command in ("inspect", "quantize", "dequantize", "validate"):
            output = Path(scratch, command)
            options = {"inspect": [], "validate": ["--source", models / "plain"]}.get(command, ["-o", output])
            status, stdout, stderr = run_qz(
                command, model, *options, *data.draw(st.sampled_from([[], ["--json"]]))
            )
            assert status in ({0, 1, 2} if command == "validate" else {0, 2}), stdout + stderr
            assert ("error: " in stderr) == (status == 2), stderr
            assert output.exists() == (status == 0 and "-o" in options)
            for path in output.glob("*.safetensors"):
                assert safetensors.deserialize(path.read_bytes())
        assert not list(Path(scratch).glob(".*"))

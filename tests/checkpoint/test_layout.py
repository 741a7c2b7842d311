import json
import tempfile
from pathlib import Path

import pytest
import safetensors
from hypothesis import given, settings
from hypothesis import strategies as st

from quantize_cli import CheckpointError
from quantize_cli.checkpoint import layout as layout_module
from quantize_cli.checkpoint.headers import BATCH_TENSORS
from quantize_cli.checkpoint.layout import alone, create_shards, lay_out
from quantize_cli.checkpoint.opening import open_checkpoint
from quantize_cli.checkpoint.tensors import DTYPE_BITS, TensorSpec
from tests.support.checkpoints import INDEX_NAME

SPECS = st.builds(
    TensorSpec,
    name=st.text(max_size=12).filter(lambda name: name != "__metadata__"),
    dtype=st.sampled_from(["I64", "F32", "BF16", "F8_E4M3", "U8"]),
    shape=st.lists(st.integers(0, 9), max_size=3).map(tuple),
)


def singles(count, size=8):
    return [alone(TensorSpec(f"t{number}", "U8", (size,))) for number in range(count)]


@settings(derandomize=True, deadline=None, max_examples=80)
@given(
    specs=st.lists(SPECS, min_size=1, max_size=12, unique_by=lambda spec: spec.name),
    group_size=st.integers(1, 3),
    limit=st.integers(1, 3000),
    start=st.text(max_size=3),
)
def test_the_library_finds_each_tensor_where_the_layout_said(specs, group_size, limit, start):
    cuts = [slice(first, first + group_size) for first in range(0, len(specs), group_size)]
    layout = lay_out([(start, tuple(specs[cut])) for cut in cuts], limit, {})
    specs = [TensorSpec(start + spec.name, spec.dtype, spec.shape) for spec in specs]
    groups = [specs[cut] for cut in cuts]
    with tempfile.TemporaryDirectory() as folder:
        places = create_shards(layout, Path(folder))
        for number, spec in enumerate(specs):
            with places[spec.name].file.open("r+b") as file:
                file.seek(places[spec.name].start)
                file.write(bytes([number + 1]) * spec.size)
        files = {path: path.read_bytes() for path in Path(folder).glob("*.safetensors")}
        assert open_checkpoint(folder).tensors == places
    assert {name: entry for data in files.values() for name, entry in safetensors.deserialize(data)} == {
        spec.name: {"dtype": spec.dtype, "shape": list(spec.shape), "data": bytes([number + 1]) * spec.size}
        for number, spec in enumerate(specs)
    }
    assert layout.size == sum(map(len, files.values()))
    assert all(place.start % (DTYPE_BITS[place.dtype] // 8) == 0 for place in places.values())
    homes = [{places[spec.name].file for spec in group} for group in groups]
    assert all(len(home) == 1 for home in homes)
    assert all(len(data) <= limit or homes.count({path}) == 1 for path, data in files.items())


def test_a_model_that_fits_is_one_file_without_an_index(tmp_path):
    create_shards(lay_out(singles(3), 10**6, {}), tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["model.safetensors"]


def test_shards_are_filled_in_order_and_indexed_as_transformers_expects(tmp_path):
    create_shards(lay_out(singles(3, 1000), 2500, {}), tmp_path)
    first, second = "model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"
    index = {"metadata": {"total_size": 3000}, "weight_map": {"t0": first, "t1": first, "t2": second}}
    assert (tmp_path / INDEX_NAME).read_text() == json.dumps(index, indent=2) + "\n"


def test_every_shard_keeps_the_metadata_and_says_its_format(tmp_path):
    places = create_shards(lay_out(singles(2), 1, {"licence": "é"}), tmp_path)
    for place in places.values():
        assert safetensors.safe_open(place.file, "numpy").metadata() == {"format": "pt", "licence": "é"}


def test_a_header_never_outgrows_the_limit_of_the_format(tmp_path, monkeypatch):
    monkeypatch.setattr(layout_module, "MAX_HEADER_BYTES", 400_000)
    layout = lay_out(singles(3 * BATCH_TENSORS), 10**9, {})
    assert max(shard.header_size for shard in layout.shards) <= 400_000
    assert len(layout.shards[0].names) > BATCH_TENSORS
    places = create_shards(layout, tmp_path)
    model = open_checkpoint(tmp_path)
    assert (model.tensors, model.warnings) == (places, ())


def test_two_outputs_of_one_name_are_refused():
    with pytest.raises(CheckpointError, match="t1: the source has a tensor of this name"):
        lay_out(singles(2) + singles(2)[1:], 1, {})


def test_an_output_that_could_not_be_opened_again_is_refused(monkeypatch):
    monkeypatch.setattr(layout_module, "MAX_TENSORS", 2)
    with pytest.raises(CheckpointError, match="the output: has more tensors than the limit"):
        lay_out(singles(3), 1000, {})

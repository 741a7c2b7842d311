"""The streamed job stores what the reference computes, and refuses values that it cannot store."""

import os

import numpy as np
import pytest

from quantize_cli import (
    Block,
    CheckpointError,
    InputError,
    InvalidValueError,
    Options,
    Scheme,
    dequantize_checkpoint,
    plan_checkpoint,
    quantize_checkpoint,
    validate_checkpoint,
)
from quantize_cli.engine import compare, write
from quantize_cli.numerics import reference
from tests.support.arrays import random_values, same_bits
from tests.support.checkpoints import NUMPY_DTYPES, folder_contents, read_tensors, write_llama, write_tensors
from tests.support.reconstruction import rebuild

BF16 = NUMPY_DTYPES["BF16"]
NAME = "layers.0.fc.weight"


def run(tmp_path, tensors, **flags):
    source = write_tensors(tmp_path / "model", tensors)
    return quantize_checkpoint(source, tmp_path / "out", Options(**flags))


@pytest.mark.parametrize(
    ("flags", "block"),
    [
        ({"scheme": "int3", "group": 64, "asymmetric": True}, Block.group(64)),
        ({"scheme": "int5", "asymmetric": True, "granularity": "tensor"}, Block.tensor()),
        ({"scheme": "fp8", "block": "100x128"}, Block.grid(100, 128)),
        ({"scheme": "W8A8"}, Block.channel()),
        ({"scheme": "nvfp4"}, Block.group(16)),
    ],
    ids=str,
)
def test_a_weight_of_several_bands_equals_the_reference_at_any_thread_count(tmp_path, flags, block):
    weight = random_values(0, (4203, 1088), BF16, "outliers")
    source = write_tensors(tmp_path / "model", {NAME: weight, "embed.weight": weight})
    results = [quantize_checkpoint(source, tmp_path / str(n), Options(**flags), threads=n) for n in (1, 5)]
    assert folder_contents(tmp_path / "1") == folder_contents(tmp_path / "5")

    name = flags["scheme"].replace("W8A8", "int8")
    scale = None if name == "nvfp4" else "bf16"
    scheme = Scheme.named(name, block, symmetric=not flags.get("asymmetric"), scale=scale)
    expected, rebuilt = (
        reference.dequantize(reference.quantize(weight, scheme, "search")),
        rebuild(tmp_path / "5"),
    )
    assert np.array_equal(rebuilt[NAME], expected)
    assert np.array_equal(rebuilt["embed.weight"], weight)

    validated = validate_checkpoint(tmp_path / "5")
    assert validated.faults == ()
    errors = np.abs(expected.astype(np.float64) - weight.astype(np.float64))
    relative = np.linalg.norm(errors) / np.linalg.norm(weight.astype(np.float64))
    for figures in (results[0].error, validated.error):
        measured = (figures.max_abs_error, figures.mean_abs_error, figures.relative_error, figures.sqnr_db)
        assert measured == pytest.approx(
            (errors.max(), errors.mean(), relative, -20 * np.log10(relative)), 1e-5
        )


def test_a_dry_run_gives_the_exact_size_and_writes_nothing(tmp_path):
    source, options = (
        write_llama(tmp_path / "model", shards=3),
        Options(asymmetric=True, max_shard_size="30KB"),
    )
    planned = plan_checkpoint(source, options)
    assert (os.listdir(tmp_path), planned.read_weights, planned.error) == (["model"], False, None)  # noqa: PTH208
    quantize_checkpoint(source, tmp_path / "out", options)
    sizes = [file.stat().st_size for file in (tmp_path / "out").glob("*.safetensors")]
    assert (planned.output_bytes, planned.shards) == (sum(sizes), len(sizes))
    assert planned.source_bytes == sum(file.stat().st_size for file in source.glob("*.safetensors"))
    assert len(sizes) > 1


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, 1e20])
@pytest.mark.parametrize("scheme", ["int4", "nvfp4", "fp8"])
def test_an_unusable_value_is_refused_with_its_tensor_and_position(tmp_path, scheme, value):
    weight = random_values(0, (4200, 1024), BF16)
    weight[4150, 77] = value
    with pytest.raises(InvalidValueError, match=rf"{NAME} holds (NaN|.Inf|9.9\d*e\+19) at \[4150, 77\]"):
        run(tmp_path, {NAME: weight}, scheme=scheme)
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


def test_masks_and_empty_and_scalar_tensors_are_copied(tmp_path):
    kept = {
        "attention.mask": np.array([[0, -np.inf], [np.nan, 0]], np.float32),
        "empty.weight": np.empty((0, 64), np.float32),
        "hollow.weight": np.empty((64, 0), np.float32),
        "scalar.weight": np.array(3, np.float32),
        "ids": np.arange(5),
        "flags": np.array([True, False, True]),
    }
    result = run(tmp_path, {NAME: random_values(0, (8, 128)), **kept})
    stored = read_tensors(tmp_path / "out")
    assert [name for name in kept if not same_bits(stored[name], kept[name])] == []
    assert [warning for warning in result.warnings if "empty" in warning or "scalar" in warning] == []
    assert validate_checkpoint(tmp_path / "out").faults == ()


@pytest.mark.parametrize("asymmetric", [False, True])
@pytest.mark.parametrize("dtype", ["BF16", "F16", "F32"])
def test_zero_constant_and_one_sided_groups_stay_within_half_a_step(tmp_path, dtype, asymmetric):
    kinds = ("zeros", "constant", "one-sided", "negative", "sparse")
    weight = np.stack([random_values(0, 128, NUMPY_DTYPES[dtype], kind) for kind in kinds])
    run(tmp_path, {NAME: weight}, method="minmax", asymmetric=asymmetric)
    scales, rebuilt = (
        read_tensors(tmp_path / "out")[NAME + "_scale"].astype(np.float64),
        rebuild(tmp_path / "out")[NAME],
    )
    assert np.isfinite(scales).all()
    assert (scales > 0).all()
    assert (rebuilt[weight == 0] == 0).all()
    assert (np.abs(rebuilt - weight.astype(np.float64)) <= scales * 0.50001).all()
    assert validate_checkpoint(tmp_path / "out").faults == ()


@pytest.mark.parametrize("magnitude", [1e-5, 3e-5, 1e-6])
def test_tiny_f16_weights_keep_fp8_precision(tmp_path, magnitude):
    result = run(tmp_path, {NAME: random_values(0, (16, 256), np.float16, magnitude=magnitude)}, scheme="fp8")
    assert (read_tensors(tmp_path / "out")[NAME + "_scale"] > 0).all()
    assert 0 < result.error.relative_error < 0.03
    assert validate_checkpoint(tmp_path / "out").faults == ()


def test_values_that_a_clipped_fp8_scale_cannot_reach_saturate(tmp_path):
    weight = np.tile(np.linspace(-1, 1, 32, dtype=np.float32) * 450, (4, 2)).astype(BF16)
    run(tmp_path, {NAME: weight}, scheme="mxfp8")
    assert np.abs(rebuild(tmp_path / "out")[NAME]).max() == 448


def test_weights_that_would_overflow_f16_when_rebuilt_are_refused(tmp_path):
    weight = np.tile(np.array([-65504, 65504], np.float16), (2, 64))
    with pytest.raises(InvalidValueError, match=f"{NAME} holds values up to 65504, which could overflow F16"):
        run(tmp_path, {NAME: weight}, method="minmax")


def test_a_row_past_the_limit_is_refused_by_the_plan(tmp_path):
    source = write_tensors(tmp_path / "model", {NAME: np.zeros((1, 2**22 + 128), BF16)})
    with pytest.raises(CheckpointError, match="past the limit of 4,194,304"):
        plan_checkpoint(source)


def test_a_source_cut_short_during_the_run_leaves_no_output(tmp_path):
    source = write_tensors(tmp_path / "model", {NAME: random_values(0, (64, 128), BF16)})

    def cut_once_the_peaks_are_found(stage, done, total):
        if done == total:
            os.truncate(source / "model.safetensors", 1000)

    with pytest.raises(CheckpointError, match=f"ends inside {NAME}"):
        quantize_checkpoint(
            source, tmp_path / "out", Options(scheme="nvfp4"), progress=cut_once_the_peaks_are_found
        )
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


def test_dequantize_refuses_a_plain_model_and_a_damaged_scale(tmp_path):
    run(tmp_path, {NAME: random_values(0, (8, 128))})
    with pytest.raises(CheckpointError, match="no quantized weights"):
        dequantize_checkpoint(tmp_path / "model", tmp_path / "dense")
    tensors = read_tensors(tmp_path / "out")
    tensors[NAME + "_scale"][3] = np.nan
    write_tensors(tmp_path / "out", tensors)
    with pytest.raises(CheckpointError, match=f"{NAME} is damaged"):
        dequantize_checkpoint(tmp_path / "out", tmp_path / "dense")
    assert not (tmp_path / "dense").exists()


def experts(count):
    shapes = {"fc1": (40, 128), "fc2": (24, 256), "fc3": (3, 5)}
    taller_than_a_strip = {"fc4": (128, 640)}
    return {
        f"layers.{index}.{name}.weight": random_values(index, shape, BF16, magnitude=0.01 * (1 + index % 7))
        for index in range(count)
        for name, shape in (shapes | taller_than_a_strip if index < 9 else shapes).items()
    }


@pytest.mark.parametrize(
    "flags",
    [
        {"scheme": "int3", "asymmetric": True},
        {"scheme": "fp8", "granularity": "tensor"},
        {"scheme": "int8", "block": "16x32"},
        {"scheme": "nvfp4", "runtime": "qz"},
        {"scheme": "int5", "flat": 24, "runtime": "qz"},
        {"scheme": "int9", "axis": 1, "runtime": "qz"},
    ],
    ids=str,
)
def test_small_weights_give_the_same_results_stacked_as_one_by_one(tmp_path, monkeypatch, flags):
    source = write_tensors(tmp_path / "model", experts(120))
    quantize_checkpoint(source, tmp_path / "stacked", Options(**flags))
    validated = validate_checkpoint(tmp_path / "stacked")
    monkeypatch.setattr(write, "kind_of", lambda *_: None)
    monkeypatch.setattr(compare, "kind_of", lambda *_: None)
    monkeypatch.setattr("quantize_cli.engine.checksums.BUNDLED_BYTES", 0)
    quantize_checkpoint(source, tmp_path / "single", Options(**flags))
    assert folder_contents(tmp_path / "stacked") == folder_contents(tmp_path / "single")
    assert validated.passed
    assert validated == validate_checkpoint(tmp_path / "stacked")


def test_a_nan_among_many_small_weights_is_traced_to_its_own(tmp_path):
    tensors = experts(9)
    tensors["layers.5.fc2.weight"][7, 200] = np.nan
    with pytest.raises(InvalidValueError, match=r"layers.5.fc2.weight holds NaN at \[7, 200\]"):
        run(tmp_path, tensors)


@pytest.mark.parametrize("flags", [{}, {"scheme": "FP8_BLOCK"}, {"axis": 1, "runtime": "qz"}], ids=str)
def test_a_nan_is_named_in_a_later_tile_of_a_later_band(tmp_path, flags):
    weight = np.ones((2560, 2048), BF16)
    weight[2500, 2040] = np.nan
    source = write_tensors(tmp_path / "model", {NAME: weight})
    with pytest.raises(InvalidValueError, match=r"holds NaN at \[2500, 2040\]"):
        quantize_checkpoint(source, tmp_path / "out", Options(**flags))


def test_a_scheme_given_in_place_of_the_options_is_refused(tmp_path):
    with pytest.raises(InputError, match="options must be of type Options, not str"):
        quantize_checkpoint(tmp_path, tmp_path / "out", "int4")

"""Static scales, from the flags to what transformers holds."""

import json
import re
import shutil

import pytest
import torch

from quantize_cli import CheckpointError, Options, plan_checkpoint, quantize_checkpoint, validate_checkpoint
from quantize_cli.calibration.activations import scales as finding
from quantize_cli.calibration.model.loading import ready_to_run
from quantize_cli.errors import PlanRefusedError
from quantize_cli.jobs import quantize_job
from quantize_cli.runtimes.static import NO_CACHE_IN_TRANSFORMERS, TESTED
from tests.support.checkpoints import read_tensors
from tests.support.cli import run_json, run_qz
from tests.support.language import divergence, prose, save_model
from tests.support.loading import (
    LoudFailure,
    SilentFailure,
    assert_fails,
    assert_loads_exactly,
    load,
    quantized,
    unguarded,
)
from tests.support.static import (
    FLAGSHIP,
    SCALE_ENDINGS,
    STATIC_SCHEMES,
    change_tensors,
    every_scheme,
    save_with,
    scales_of,
)
from tests.survey.tiny import auto_class_of

LAYER = "model.layers.1"
STATIC = {"scheme": "FP8_STATIC", "kv_cache": "fp8"}
EVERYDAY = ("llama", "gemma2", "phi3", "mixtral", "qwen3_next", "gemma3", "qwen3_5_moe")
WITHOUT_CACHE = ("deepseek_v3", *NO_CACHE_IN_TRANSFORMERS)
FUSED_ONLY = ("granitemoe", "qwen3_vl_moe", "gemma4")
"""transformers loads their experts only dense."""


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    """Reading text is far faster than having the model write it."""
    path = tmp_path_factory.mktemp("text") / "prose.txt"
    path.write_text(prose(1100))
    return path


@pytest.fixture(scope="module")
def output(llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("static") / "out"
    quantized(llama, folder, samples=8, **STATIC)
    return folder


@pytest.fixture(scope="module")
def mixtral(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("mixtral"), "mixtral")


def assert_holds_every_scale(model_type, folder, cache):
    experts = STATIC_SCHEMES if model_type == "llama4" else ["fp8"] * 3
    source, policy = every_scheme(model_type, folder, ["keep"] * 3 if model_type in FUSED_ONLY else experts)
    options = Options(policy=policy, kv_cache=cache, samples=1, strict=True)
    quantize_checkpoint(source, folder / "out", options, threads=1)
    model, stored = assert_loads_exactly(folder / "out", auto_class_of(model_type)), scales_of(folder / "out")
    assert {name.rpartition(".")[2] for name in stored} == {
        *("input_scale", "input_global_scale"),
        *(("k_scale", "v_scale") if cache else ()),
    }
    held = {name: one.item() for name, one in model.state_dict().items() if name.endswith(SCALE_ENDINGS)}
    assert by_block(held) == by_block(stored)


def by_block(scales):
    """transformers renames what lies around a multimodal model's blocks."""
    return sorted((re.sub(r".*(?=layers\.)", "", name), value) for name, value in scales.items())


@pytest.mark.parametrize(
    "model_type",
    [pytest.param(name, marks=[] if name in EVERYDAY else pytest.mark.sweep) for name in TESTED],
)
def test_transformers_holds_every_scale_on_each_architecture_with_a_yes(tmp_path, model_type):
    assert_holds_every_scale(model_type, tmp_path, None if model_type in WITHOUT_CACHE else "fp8")


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("model_type", "failure"),
    [
        ("llama4", (SilentFailure, "missing_keys.*vision_model.*k_scale")),
        ("gemma4", (LoudFailure, "head_dim")),
    ],
)
def test_a_cache_that_only_vllm_loads_is_still_measured(tmp_path, model_type, failure):
    source, output = save_with(model_type, tmp_path / "source"), tmp_path / "out"
    with pytest.raises(PlanRefusedError, match="drop --kv-cache, or add --runtime vllm"):
        plan_checkpoint(source, Options(scheme="fp8", kv_cache="fp8"))
    quantized(source, output, policy=FLAGSHIP, samples=1)
    assert_fails(output, failure, auto_class_of(model_type))
    result = validate_checkpoint(output, kl=True)
    assert result.passed, result.faults
    assert {one.name for one in result.fidelity.clipping} == scales_of(output).keys()


def test_a_complex_rotary_table_stays_complex_for_kl(tmp_path):
    model = load(save_with("llama4", tmp_path), auto_class_of("llama4"))
    table = model.vision_model.rotary_emb.freqs_ci.clone()
    assert torch.equal(ready_to_run(model, torch.device("cpu")).vision_model.rotary_emb.freqs_ci, table)
    assert table.imag.any() and model.dtype == torch.float32


def test_the_scales_fit_what_the_original_feeds_each_layer_and_the_cache(llama, text, tmp_path):
    quantized(llama, tmp_path, text=text, samples=2, **STATIC)
    tokens = torch.tensor([int(word[1:]) for word in text.read_text().split()[:128]]).view(2, 64)
    model, peaks = load(llama, dtype=torch.float32), {}
    for name, module in model.named_modules():
        if name.endswith("_proj"):
            module.register_forward_pre_hook(
                lambda _, x, name=name: peaks.update({f"{name}.input_scale": x[0]})
            )
    for number, layer in enumerate(model(tokens, use_cache=True).past_key_values.layers):
        attention = f"model.layers.{number}.self_attn"
        peaks |= {f"{attention}.k_scale": layer.keys, f"{attention}.v_scale": layer.values}
    scales = scales_of(tmp_path)
    assert scales.keys() == peaks.keys()
    assert all(1 <= 448 * scales[name] / seen.abs().max() <= 4.05 for name, seen in peaks.items())
    for members in (("self_attn.q", "self_attn.k", "self_attn.v"), ("mlp.gate", "mlp.up")):
        assert len({scales[f"{LAYER}.{member}_proj.input_scale"] for member in members}) == 1


def test_the_dry_run_is_exact_and_reads_no_weights(llama, output):
    planned = plan_checkpoint(llama, Options(**STATIC))
    assert (planned.read_weights, planned.calibration, planned.static_scales) == (False, None, 27)
    assert planned.output_bytes == (output / "model.safetensors").stat().st_size


def test_the_card_and_the_manifest_record_the_scales(output):
    card, manifest = (output / "README.md").read_text(), json.loads((output / "qz_manifest.json").read_text())
    assert "fp8_e4m3 channel, fp8 tensor static activations" in card and "FP8 KV cache" in card
    assert manifest["manifest_version"] == 2
    assert {extra[0] for extra in manifest["extras"]} == scales_of(output).keys()


def test_the_commands_tell_of_the_cache_and_of_clipping(llama, text, tmp_path):
    flags = ("--scheme", "keep", "--kv-cache", "fp8", "--text", text, "--samples", 2, "-o", tmp_path / "out")
    assert "fp8, with calibrated scales" in run_qz("quantize", llama, *flags).stdout
    assert (
        "0 of 6 static scales clipped" in run_qz("validate", tmp_path / "out", "--kl", "--text", text).stdout
    )
    assert run_json("quantize", llama, *flags, "--overwrite", "--dry-run")["result"]["kv_cache"] == "fp8"
    # The weights are the original's, so all of this comes from the cache.
    assert validate_checkpoint(tmp_path / "out", kl=True, text=text).fidelity.kl > 1e-5


@pytest.mark.parametrize("leaf", ["mlp.up_proj.input_scale", "self_attn.v_scale"])
@pytest.mark.parametrize(
    ("factor", "check"),
    [(None, "structure"), (0, "values"), (-1, "values"), (float("nan"), "values"), (2, "checksums")],
)
def test_validate_names_a_damaged_scale(output, tmp_path, leaf, factor, check):
    folder, name = shutil.copytree(output, tmp_path / "out"), f"{LAYER}.{leaf}"

    def damage(tensors):
        scale = tensors.pop(name)
        if factor is not None:
            tensors[name] = (scale * factor).astype(scale.dtype)

    change_tensors(folder, damage)
    if check != "checksums":
        (folder / "qz_manifest.json").unlink()
    assert (check, name) in {(fault.check, fault.subject) for fault in validate_checkpoint(folder).faults}


@pytest.mark.parametrize("leaf", ["mlp.down_proj.input_scale", "self_attn.k_scale"])
def test_kl_counts_what_a_scale_clips_and_shows_the_cost(llama, output, text, tmp_path, leaf):
    folder, name = shutil.copytree(output, tmp_path / "out"), f"{LAYER}.{leaf}"
    change_tensors(
        folder, lambda tensors: tensors.update({name: (tensors[name] / 64).astype(tensors[name].dtype)})
    )
    sound, tight = (
        validate_checkpoint(one, source=llama, kl=True, text=text).fidelity for one in (output, folder)
    )
    assert {one.name for one in sound.clipping if one.values and not one.clipped} == scales_of(output).keys()
    assert tight.clipping[0].name == name and 0 < tight.clipping[0].clipped < tight.clipping[0].values
    assert tight.kl > 1.5 * sound.kl


@pytest.mark.parametrize("method", ["minmax", "gptq", "distill"])
@pytest.mark.usefixtures("few_row_steps")
def test_experts_share_their_scales_and_unseen_ones_are_listed(mixtral, tmp_path, method):
    (tmp_path / "same.txt").write_text("w17 " * 300)
    options = {"scheme": "FP8_STATIC", "runtime": "vllm", "text": tmp_path / "same.txt", "samples": 2}
    result = quantized(mixtral, tmp_path / "out", method=method, **options)
    unseen, tensors = result.calibration.unseen_experts, read_tensors(tmp_path / "out")
    assert len(unseen) == 2 * 2 * 3 and any("no token reached 12 weights" in one for one in result.warnings)
    experts = [f"{LAYER}.block_sparse_moe.experts.{number}" for number in range(4)]
    for leaves in (("w1", "w3"), ("w2",)):
        assert len({tensors[f"{one}.{leaf}.input_scale"].item() for one in experts for leaf in leaves}) == 1
    # Otherwise vLLM would round one of the two again.
    assert all(tensors[f"{one}.w1.weight_scale"] == tensors[f"{one}.w3.weight_scale"] for one in experts)


def test_transformers_drops_the_static_scales_of_experts(mixtral, text, tmp_path, monkeypatch):
    unguarded(monkeypatch)
    quantized(mixtral, tmp_path, scheme="FP8_STATIC", text=text, samples=2)
    assert_fails(tmp_path, (SilentFailure, "unexpected_keys.*input_scale"))


@pytest.mark.parametrize("model_type", ["mixtral", "granitemoe"])
def test_kl_rounds_the_inputs_of_experts_as_a_server_does(text, tmp_path, model_type):
    source = save_model(tmp_path / "source", model_type)
    quantized(source, tmp_path / "out", policy=FLAGSHIP, text=text, samples=4)
    sound = validate_checkpoint(tmp_path / "out", kl=True, text=text)
    assert sound.passed, sound.faults
    assert {one.name for one in sound.fidelity.clipping} == scales_of(tmp_path / "out").keys()
    names = [name for name in scales_of(tmp_path / "out") if ".experts." in name]
    change_tensors(
        tmp_path / "out", lambda tensors: tensors.update({name: tensors[name] * 1e4 for name in names})
    )
    assert validate_checkpoint(tmp_path / "out", kl=True, text=text).fidelity.kl > 2 * sound.fidelity.kl


@pytest.mark.parametrize("scheme", ["W4A4", "NVFP4_W4A4"])
def test_gptq_gains_by_solving_for_the_quantized_inputs(llama, tmp_path, monkeypatch, scheme):
    # On fewer samples, the gain is no larger than the noise.
    options = {"scheme": scheme, "method": "gptq", "samples": 128}
    options |= {"group": 64} if scheme == "W4A4" else {}
    quantized(llama, tmp_path / "aware", **options)
    monkeypatch.setattr("quantize_cli.jobs.calibrating.Rounding", lambda *_: None)
    quantized(llama, tmp_path / "blind", **options)
    aware, blind = divergence(llama, tmp_path / "aware", tmp_path / "blind")
    assert aware < blind


@pytest.mark.parametrize(("scheme", "warns"), [("W8A8_STATIC", True), ("FP8_STATIC", False)])
def test_a_scale_that_massive_activations_make_coarse_gets_a_warning(llama, text, tmp_path, scheme, warns):
    def amplify(tensors):
        for leaf in ("gate", "up"):
            weight = tensors[f"{LAYER}.mlp.{leaf}_proj.weight"]
            weight[0], weight[0, 0] = 0, 10
        tensors["model.embed_tokens.weight"][:, 0] = 0
        tensors["model.embed_tokens.weight"][int(text.read_text().split()[0][1:]), 0] = 100
        for name in ("0.self_attn.o", "0.mlp.down", "1.self_attn.o"):
            tensors[f"model.layers.{name}_proj.weight"][0] = 0

    change_tensors(shutil.copytree(llama, tmp_path / "source"), amplify)
    result = quantized(tmp_path / "source", tmp_path / "out", scheme=scheme, text=text, samples=2)
    assert any(f"{LAYER}.mlp.down_proj.input_scale" in warning for warning in result.warnings) == warns


def test_an_interrupted_run_keeps_its_scales(llama, text, tmp_path, monkeypatch):
    options = {"text": text, "samples": 2, **STATIC}
    quantized(llama, tmp_path / "whole", **options)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(quantize_job, "write_manifest", lambda *_: 1 / 0)
        quantized(llama, tmp_path / "out", **options)
    monkeypatch.setattr(finding, "Histogram", None)
    quantized(llama, tmp_path / "out", **options)
    assert scales_of(tmp_path / "out") == scales_of(tmp_path / "whole")


def test_a_model_that_calibration_cannot_run_is_refused_in_the_dry_run(tmp_path):
    with pytest.raises(CheckpointError, match="--kv-cache takes"):
        plan_checkpoint(save_model(tmp_path, "t5"), Options(kv_cache="fp8", scheme="fp8"))

"""What the rules allow loads, and what they refuse really fails in transformers."""

import pytest

from quantize_cli.errors import PlanRefusedError
from quantize_cli.jobs.quantize import quantize_checkpoint
from quantize_cli.planning.options import Options
from tests.loaders.architectures import SPECIMENS
from tests.support.checkpoints import write_llama
from tests.support.loading import assert_loads_exactly, failure, quantized, unguarded
from tests.support.plans import rule, write_policy


@pytest.fixture(scope="module")
def experts(tmp_path_factory):
    sizes = {"hidden_size": 128, "moe_intermediate_size": 256, "num_experts": 2}
    return SPECIMENS["qwen2_moe"].save(tmp_path_factory.mktemp("experts"), **sizes)


def assert_rightly_refused(source, folder, monkeypatch, **options):
    with pytest.raises(PlanRefusedError, match="transformers would not load"):
        quantize_checkpoint(source, folder / "out", Options(**options))
    quantized(source, folder / "own", runtime="qz", **options)
    assert failure(folder / "own") == "loud"
    unguarded(monkeypatch)
    quantize_checkpoint(source, folder / "out", Options(**options))
    assert failure(folder / "out")


@pytest.mark.parametrize(
    "options",
    [
        *({"scheme": name} for name in ("int3", "int8", "W4A8", "FP8_DYNAMIC", "mxfp4", "MXFP6A16")),
        {"granularity": "tensor"},
        {"block": "48x48"},
        {"scheme": "fp8", "granularity": "tensor"},
        {"ignore": ["*.experts"]},
        {"ignore": ["model.layers.0"], "scheme": "fp8"},
    ],
    ids=str,
)
def test_experts_load(experts, tmp_path, options):
    quantized(experts, tmp_path / "out", **options)
    assert_loads_exactly(tmp_path / "out")


@pytest.mark.parametrize("pattern", ["*.experts", "*.shared_expert", "*.self_attn"])
def test_experts_may_differ_from_the_other_layers(experts, tmp_path, pattern):
    quantized(experts, tmp_path / "out", policy=write_policy(tmp_path, rule(pattern, "int8")))
    assert_loads_exactly(tmp_path / "out")


def test_a_regex_for_shared_experts_is_not_taken_for_that_of_the_routed_ones(tmp_path):
    source = SPECIMENS["deepseek_v3"].save(tmp_path / "source")
    quantized(source, tmp_path / "out", policy=write_policy(tmp_path, rule("*.shared_experts", "int8")))
    assert_loads_exactly(tmp_path / "out")


@pytest.mark.parametrize(
    "options",
    [
        *({"scheme": name} for name in ("W4A16_ASYM", "W8A8", "FP8_BLOCK", "nvfp4", "mxfp8")),
        {"scheme": "fp8", "group": 32},
        {"ignore": ["model.layers.0"]},
        {"ignore": ["*.experts.1"], "scheme": "fp8"},
    ],
    ids=str,
)
def test_refused_experts_do_not_load(experts, tmp_path, monkeypatch, options):
    assert_rightly_refused(experts, tmp_path, monkeypatch, **options)


@pytest.mark.parametrize("scheme", ["int4", "W8A8"])
def test_refused_embeddings_do_not_load(tmp_path, monkeypatch, scheme):
    policy = write_policy(tmp_path, rule("*.embed_tokens", scheme))
    assert_rightly_refused(write_llama(tmp_path / "source"), tmp_path, monkeypatch, policy=policy)


@pytest.mark.parametrize("model_type", ["gpt_oss", "llama4_text", "gpt2", "mamba"])
def test_fused_experts_and_convolutions_under_runtime_qz_fail_loudly(tmp_path, model_type):
    result = quantized(SPECIMENS[model_type].save(tmp_path / "source"), tmp_path / "out", runtime="qz")
    assert any(
        tensor.scheme and (len(tensor.shape) > 2 or "c_fc" in tensor.name) for tensor in result.tensors
    )
    assert failure(tmp_path / "out") == "loud"

"""What is known of each architecture, by its `model_type`.

To add one, give it a row here and a tiny config in the sweep (tests/loaders/architectures.py).
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

Renames = tuple[tuple[str, str], ...]
"""Runs of whole name parts in the checkpoint and what a loader calls them, applied in order."""


@dataclass(frozen=True, slots=True)
class Architecture:
    tested: bool = False
    """Whether the sweep covers it. Nothing else earns a verdict of yes."""
    vllm: bool = False
    """Whether vLLM has its own implementation, to which its rules apply."""
    packs: bool = True
    """False where transformers' set-up code reads `.weight`, which a packed layer lacks."""
    conv1d: bool = False
    """Whether `c_attn` and its siblings are GPT-2's transposed Conv1D rather than Linear."""
    head: str = "lm_head"
    """The name of the output head, which a file lacks when it is tied to the embedding."""
    renames: Renames = ()
    """What transformers renames at load. It renames no targets, so they must match both names."""
    vllm_renames: Renames = ()
    split: tuple[str, ...] = ()
    """Leaf names of the weights that transformers cuts up at load, which works on dense ones only."""


UNKNOWN = Architecture()
_TESTED = Architecture(tested=True)
_SERVED = Architecture(tested=True, vllm=True)

_LLAVA = (("language_model.model", "model.language_model"), ("language_model.lm_head", "lm_head"))
_QWEN2_VL = (("model.layers", "model.language_model.layers"),)
_VIT_ATTENTION = (
    ("attention.attention.query", "attention.q_proj"),
    ("attention.attention.key", "attention.k_proj"),
    ("attention.attention.value", "attention.v_proj"),
    ("attention.output.dense", "attention.o_proj"),
)
_VIT_MLP = (("intermediate.dense", "mlp.fc1"), ("output.dense", "mlp.fc2"))
_VIT = (("encoder.layer", "layers"), *_VIT_ATTENTION, *_VIT_MLP)

_ROWS = {
    "llama": _SERVED,
    "gpt_neox": replace(_SERVED, renames=(("embed_out", "lm_head"),)),
    "mixtral": replace(_SERVED, renames=(("block_sparse_moe", "mlp"),)),
    "llava": replace(_SERVED, renames=_LLAVA),
    "qwen2_vl": replace(_SERVED, renames=_QWEN2_VL),
    "whisper": replace(_SERVED, vllm_renames=(("fc1", "mlp.fc1"), ("fc2", "mlp.fc2"))),
    "vit": replace(_TESTED, renames=_VIT),
    "t5 falcon gpt_bigcode mamba siglip_vision_model mamba2 falcon_mamba rwkv xlstm recurrent_gemma "
    "nanochat blt modernbert-decoder kosmos-2 pix2struct udop": Architecture(packs=False),
    "gpt2 gpt-sw3 openai-gpt imagegpt decision_transformer clvp": Architecture(conv1d=True),
}
ARCHITECTURES = {model_type: row for names, row in _ROWS.items() for model_type in names.split()}

_TEXT_CONFIGS = ("text_config", "llm_config", "language_config")


def model_type_of(config: object) -> str | None:
    model_type = config.get("model_type") if isinstance(config, Mapping) else None
    return model_type.lower() if isinstance(model_type, str) else None


def architecture_of(config: object) -> Architecture:
    return ARCHITECTURES.get(model_type_of(config) or "", UNKNOWN)


def architectures_in(config: Mapping[str, Any] | None) -> Iterator[Architecture]:
    """That of the model, then those of the models that it is made of."""
    return map(architecture_of, (config, *(config or {}).values()))


def text_configs(config: Mapping[str, Any] | None) -> list[Mapping[str, Any]]:
    """The config of the language model inside a multimodal model, if any, and then `config` itself."""
    candidates = [*((config or {}).get(key) for key in _TEXT_CONFIGS), config]
    return [candidate for candidate in candidates if isinstance(candidate, Mapping)]


def setting(config: Mapping[str, Any] | None, key: str) -> int | None:
    """A positive count from the language model's config."""
    values = (candidate.get(key) for candidate in text_configs(config))
    return next((value for value in values if type(value) is int and value > 0), None)

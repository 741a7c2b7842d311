"""What vLLM does not load. These rules were read from its source; no test runs vLLM."""

from collections.abc import Mapping, Sequence
from typing import Any

from quantize_cli.compressed.architectures import Renames, setting
from quantize_cli.compressed.encodings import Activations, Format
from quantize_cli.compressed.limits import Limit, Slicing, Use

VLLM_VERSION = "0.35.0"
USUAL_TP = (1, 2, 4, 8, 16)

FUSED_SETS = (
    ("q_proj", "k_proj", "v_proj"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("wq", "wk", "wv"),
    ("query", "key", "value"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
)
"""Siblings that become one layer, in the order of their rows."""
NEVER_FUSED = (".encoder_attn.q_proj",)
"""In cross-attention the query has another input than the key and the value."""

EXPERT_RENAMES: Renames = (("w1", "gate_proj"), ("w3", "up_proj"), ("w2", "down_proj"))
"""vLLM looks an expert's scheme up under either name, depending on the model."""

_SPLITS = {
    ending: split
    for split, endings in {
        "columns": "o_proj out_proj down_proj w2 wo fc2 fc_out c_proj dense dense_4h_to_h",
        "rows": "intermediate.dense",
        "none": "q_a_proj kv_a_proj_with_mqa",
    }.items()
    for ending in endings.split()
}
"""How tensor parallelism cuts a layer, by the end of its name. All others are cut by rows."""
_FOLLOWED = {leaf for members in FUSED_SETS for leaf in members[:-1]}
_KEY_VALUE = ("k_proj", "v_proj", "wk", "wv")
_DIVIDED_SETTINGS = ("num_attention_heads", "intermediate_size", "moe_intermediate_size")

_MARLIN_GROUPS = (None, 32, 64, 128)

LIMITS = (
    Limit(
        lambda use: use.module == "embedding" and (use.format != Format.PACKED or use.encoding.activations),
        "vLLM takes only packed integers for an embedding; give it int4 or int8 with --runtime vllm",
    ),
    Limit(
        lambda use: use.format == Format.INT and use.encoding.activations is None,
        "vLLM takes weight-only integers only when packed; --runtime vllm packs them",
    ),
    Limit(
        lambda use: use.format == Format.PACKED and use.granularity in ("tensor", "block"),
        "vLLM has no kernel for packed integers with a scale per tensor or block; use a group or channel",
    ),
    Limit(
        lambda use: use.format == Format.FLOAT and use.granularity == "group",
        "vLLM has no kernel for FP8 by group; use --granularity channel",
    ),
    Limit(
        lambda use: use.is_expert and use.format == Format.FLOAT and use.encoding.activations is None,
        "vLLM has no kernel for weight-only FP8 experts; use FP8_DYNAMIC",
    ),
    Limit(
        lambda use: use.is_expert and use.format == Format.INT and use.granularity != "channel",
        "vLLM takes W8A8 experts only by channel; use --granularity channel",
    ),
    Limit(
        lambda use: use.is_expert and use.format == Format.MXFP6,
        "vLLM has no kernel for MXFP6 experts; use mxfp4 or mxfp8",
    ),
    Limit(
        lambda use: use.is_expert and use.format == Format.PACKED and use.encoding.activations,
        "vLLM takes packed integers with quantized activations for dense layers only; use W4A16",
    ),
    Limit(
        lambda use: (
            use.is_expert
            and (use.format, use.granularity) == (Format.PACKED, "channel")
            and (use.rows if use.slicing.split == "columns" else use.columns) % 128
        ),
        "vLLM takes integer experts by channel only where the hidden size is a multiple of 128; use a group",
    ),
    Limit(
        lambda use: use.format == Format.PACKED and use.encoding.scheme.block.columns not in _MARLIN_GROUPS,
        "vLLM's usual kernels take groups of 32, 64 or 128 only",
        loads="unknown",
    ),
    Limit(
        lambda use: use.granularity == "block" and str(use.encoding.scheme.block) != "block 128x128",
        "vLLM's usual kernels take blocks of 128x128 only",
        loads="unknown",
    ),
    Limit(
        lambda use: use.encoding.activations == Activations.FP8_TOKEN and use.format == Format.PACKED,
        "vLLM takes W4AFP8 on Hopper GPUs only",
        loads="unknown",
    ),
)
"""The first that applies is reported."""

MIXED_FUSED_SET = "vLLM fuses {members} into one layer with one scheme; give them the same"
MIXED_EXPERTS = "vLLM takes one scheme for all experts of a layer; give them the same"


def uneven_setting(config: Mapping[str, Any] | None, tp: int) -> str | None:
    """Why the model cannot be split over `tp` ranks, whatever its scheme."""
    for key in _DIVIDED_SETTINGS:
        if (count := setting(config, key)) and count % tp:
            return f"{key} is {count}, which --tp {tp} does not divide"
    heads = setting(config, "num_key_value_heads") or tp
    if heads % tp and tp % heads:
        return f"num_key_value_heads is {heads}, which can be neither split nor repeated over --tp {tp}"
    return None


def column_misfit(use: Use, tp: int) -> str | None:
    """Why a rank's share of the columns does not suit the encoding. A smaller group may."""
    if tp == 1 or use.slicing.split != "columns":
        return None
    scheme = use.encoding.scheme
    if use.columns % (tp * (scheme.block.columns or 1)):
        return f"{scheme.block} does not divide {use.columns / tp:g} columns per rank"
    if use.format == Format.PACKED and use.columns // tp * scheme.element.bits % 32:
        return f"{use.columns // tp} columns per rank do not fill whole 32-bit words"
    return None


def row_misfit(use: Use, tp: int, config: Mapping[str, Any] | None) -> str | None:
    """Why a rank's share of the rows does not suit the encoding. vLLM pads for its kernels' tiles itself."""
    ranks = 1 if use.slicing.split != "rows" or use.module == "embedding" else tp
    if use.slicing.is_key_value:
        ranks = min(ranks, setting(config, "num_key_value_heads") or ranks)
    if ranks == 1 and not use.slicing.is_followed:
        return None
    scheme, rows = use.encoding.scheme, f"{use.rows / ranks:g} rows" + " per rank" * (ranks > 1)
    if use.rows % (ranks * (scheme.block.rows or 1)):
        return f"vLLM cannot cut {rows} into whole scales by {scheme.block}"
    if not scheme.symmetric and use.rows // ranks * scheme.element.bits % 32:
        return f"vLLM needs the zero points of {rows} to fill whole 32-bit words"
    return None


def slicing_of(parts: Sequence[str]) -> Slicing:
    """For the module whose name has these parts."""
    leaf = parts[-1]
    split = _SPLITS.get(".".join(parts[-2:])) or _SPLITS.get(leaf, "rows")
    return Slicing(split, leaf in _KEY_VALUE, leaf in _FOLLOWED)

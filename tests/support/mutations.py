"""Ways to corrupt a good output, each with the reason for which the gate must catch it.

A reason is `check: part of the message`. `manifest` is what the manifest alone shows, `source` what the
source alone shows, and `alone` what shows with neither. None means that it cannot be seen that way.
"""

import json
import shutil
from collections.abc import Callable
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from tests.support.checkpoints import INDEX_NAME, read_tensors, write_file
from tests.support.releases import edited_json, edited_quantization, edited_tensors, replace_bytes

Q = "model.layers.0.self_attn.q_proj.weight"
K = "model.layers.0.self_attn.k_proj.weight"
UP = "model.layers.1.mlp.up_proj.weight"
NORM = "model.norm.weight"
EMBEDDING = "model.embed_tokens.weight"

BASES = {
    "int4": {"scheme": "int4", "group": 32, "max_shard_size": 30_000},
    "asymmetric": {"scheme": "int4", "group": 32, "asymmetric": True},
    "channel": {"scheme": "int8"},
    "tied": {"scheme": "int4", "group": 32, "model": {"tied": True}},
    "fp8": {"scheme": "fp8"},
    "W8A8": {"scheme": "W8A8"},
    "nvfp4": {"scheme": "nvfp4"},
    "mxfp4": {"scheme": "mxfp4"},
    "int11": {"scheme": "int11", "flat": 48, "runtime": "qz"},
}


@dataclass
class Mutation:
    name: str
    apply: Callable
    manifest: str
    source: str | None = None
    alone: str | None = None
    base: str = "int4"

    def __post_init__(self):
        self.source = self.source or self.alone


def tensors(edit):
    def apply(release):
        with edited_tensors(release.out) as found:
            edit(found)

    return apply


def change(name, edit):
    return tensors(lambda found: found.update({name: edit(found[name])}))


def put(name, index, value):
    return tensors(lambda found: found[name].__setitem__(index, value))


def flip(name, byte, mask):
    return change(name, lambda array: _flipped(array, byte, mask))


def swap(first, second):
    return tensors(lambda found: found.update({first: found[second], second: found[first]}))


def remove(prefix):
    return tensors(lambda found: [found.pop(name) for name in list(found) if name.startswith(prefix)])


def add(name, array):
    return tensors(lambda found: found.update({name: array}))


def quantization(edit):
    def apply(release):
        with edited_quantization(release.out) as settings:
            edit(settings)

    return apply


def group(**values):
    return quantization(lambda settings: _group(settings).update(values))


def weights(**values):
    return quantization(lambda settings: _group(settings)["weights"].update(values))


def document(name, edit):
    def apply(release):
        with edited_json(release.out / name) as found:
            edit(found)

    return apply


def write(name, data):
    def apply(release):
        (release.out / name).parent.mkdir(exist_ok=True)
        (release.out / name).write_bytes(data)

    return apply


def delete(name):
    return lambda release: (release.out / name).unlink()


def last_shard(edit):
    return lambda release: release.shards[-1].write_bytes(edit(release.shards[-1].read_bytes()))


def _flipped(array, byte, mask):
    array.reshape(-1).view(np.uint8)[byte] ^= mask
    return array


def _group(settings):
    return next(iter(settings["config_groups"].values()))


def _left_dense(release):
    with edited_tensors(release.out) as found:
        for name in [name for name in found if name.startswith(Q)]:
            del found[name]
        found[Q] = read_tensors(release.source)[Q]


def _stale_shard(release):
    """The same shard of a run on other weights."""
    file = release.shards[1]
    write_file(
        file,
        {name: np.roll(array, 1) if array.ndim == 2 else array for name, array in read_tensors(file).items()},
    )


def _swapped_shards(release):
    first, second = release.shards[:2]
    data = first.read_bytes()
    first.write_bytes(second.read_bytes())
    second.write_bytes(data)


def _weight_only_without_format(settings):
    del _group(settings)["format"], _group(settings)["input_activations"]


def _bytes(name):
    return f"checksums: {name}: its bytes have changed"


def _far(name):
    return f"error_bound: {name}: its relative error"


CONFIG = "checksums: config.json: has changed"
LEFT_DENSE = "structure: is stored quantized, but config.json leaves it dense"
FIRST_SHARD = "model-00001-of-00003.safetensors"

# fmt: off
MUTATIONS = [
    Mutation("lowest bit of a code flipped", flip(Q + "_packed", 5, 1), _bytes(Q + "_packed")),
    Mutation("exponent bit of a scale flipped", flip(Q + "_scale", 1, 0x04), _bytes(Q + "_scale"), _far(Q)),
    Mutation("bit of a kept tensor flipped", flip(EMBEDDING, 0, 1), _bytes(EMBEDDING),
             f"error_bound: {EMBEDDING}: is kept dense, but differs"),
    Mutation("codes swapped", swap(Q + "_packed", K + "_packed"), _bytes(K + "_packed"), _far(K)),
    Mutation("norms swapped", swap(NORM, "model.layers.0.input_layernorm.weight"), _bytes(NORM),
             f"error_bound: {NORM}: is kept dense, but differs"),
    Mutation("rows reversed", change(UP + "_packed", np.flipud), _bytes(UP + "_packed"), _far(UP)),
    Mutation("codes never written", change(Q + "_packed", np.zeros_like), _bytes(Q + "_packed"), _far(Q)),
    Mutation("scales zeroed", change(Q + "_scale", np.zeros_like), _bytes(Q + "_scale"), _far(Q)),
    Mutation("scales negated", change(Q + "_scale", np.negative), _bytes(Q + "_scale"), _far(Q)),
    Mutation("zero points zeroed", change(Q + "_zero_point", np.zeros_like), _bytes(Q + "_zero_point"),
             _far(Q), base="asymmetric"),
    Mutation("own layout's codes shifted", change(Q + "_codes", lambda codes: np.roll(codes, 1)),
             _bytes(Q + "_codes"), _far(Q), base="int11"),
    Mutation("NaN scale", put(Q + "_scale", (3, 1), np.nan), _bytes(Q + "_scale"),
             alone=f"values: {Q}_scale: the value at [3, 1] is NaN"),
    Mutation("infinite scale", put(Q + "_scale", (0, 1), -np.inf), _bytes(Q + "_scale"),
             alone=f"values: {Q}_scale: the value at [0, 1]"),
    Mutation("NaN code", put(Q, (5, 7), np.nan), _bytes(Q), alone=f"values: {Q}: the value at [5, 7]",
             base="fp8"),
    Mutation("NaN E8M0 scale", put(Q + "_scale", (2, 0), 255), _bytes(Q + "_scale"),
             alone=f"values: {Q}_scale: the value at [2, 0]", base="mxfp4"),
    Mutation("zero global scale", put(Q + "_global_scale", 0, 0), _bytes(Q + "_global_scale"),
             alone=f"values: {Q}_global_scale: the value at [0] is zero", base="nvfp4"),
    Mutation("global scale inverted", change(Q + "_global_scale", np.reciprocal),
             _bytes(Q + "_global_scale"), _far(Q), base="nvfp4"),
    Mutation("NaN in a norm", put(NORM, 9, np.nan), _bytes(NORM), alone=f"values: {NORM}: the value at [9]"),
    Mutation("scales transposed", change(Q + "_scale", np.transpose),
             f"checksums: {Q}_scale: is BF16 [2, 64]",
             alone=f"structure: {Q}_scale: is BF16 [2, 64], but int4 group 32"),
    Mutation("channel scales flat", change(Q + "_scale", np.ravel), f"checksums: {Q}_scale: is BF16 [64]",
             alone=f"structure: {Q}_scale: is BF16 [64], but", base="channel"),
    Mutation("codes relabelled", change(Q + "_packed", lambda codes: codes.view(np.uint32)),
             f"checksums: {Q}_packed: is U32", alone=f"structure: {Q}_packed: is U32"),
    Mutation("scales relabelled", change(Q + "_scale", lambda scales: scales.view(np.float16)),
             f"checksums: {Q}_scale: is F16", _far(Q)),
    Mutation("FP8 codes relabelled E5M2", change(Q, lambda codes: codes.view(ml_dtypes.float8_e5m2)),
             f"checksums: {Q}: is F8_E5M2", alone=f"structure: {Q}: is F8_E5M2", base="fp8"),
    Mutation("MX scales labelled E8M0",
             change(Q + "_scale", lambda scales: scales.view(ml_dtypes.float8_e8m0fnu)),
             f"checksums: {Q}_scale: is F8_E8M0", alone=f"structure: {Q}_scale: is F8_E8M0", base="mxfp4"),
    Mutation("stored shape reversed", change(UP + "_shape", np.flip), _bytes(UP + "_shape"),
             alone="structure: on a weight of shape [64, 128]"),
    Mutation("stored shape negative", put(Q + "_shape", 0, -64), _bytes(Q + "_shape"),
             alone=f"structure: {Q}_shape: holds [-64, 64]"),
    Mutation("stored shape ragged", put(Q + "_shape", 1, 63), _bytes(Q + "_shape"),
             alone=f"structure: {Q}: has 63 columns"),
    Mutation("stored shape one short", put(Q + "_shape", 1, 63), _bytes(Q + "_shape"),
             f"source: {Q}: has shape [64, 63], but [64, 64]", base="channel"),
    Mutation("scales missing", remove(Q + "_scale"),
             f"checksums: {Q}_scale: is in the manifest, but missing",
             alone=f"structure: {Q}_scale: is missing"),
    Mutation("stored shape missing", remove(Q + "_shape"), f"checksums: {Q}_shape: is in the manifest",
             alone=f"structure: {Q}_shape: is missing"),
    Mutation("codes missing", remove(Q + "_packed"), f"checksums: {Q}_packed: is in the manifest",
             alone="structure: whose codes are missing"),
    Mutation("own layout's codes missing", remove(Q + "_codes"), f"checksums: {Q}_codes: is in the manifest",
             alone="structure: whose codes are missing", base="int11"),
    Mutation("zero points missing", remove(Q + "_zero"), f"checksums: {Q}_zero_point: is in the manifest",
             alone=f"structure: {Q}_zero_point: is missing", base="asymmetric"),
    Mutation("layer missing", remove(Q), f"checksums: {Q}_packed: is in the manifest",
             f"source: {Q}: is in the source, but missing"),
    Mutation("extra tensor", add("extra.weight", np.ones(3, np.float32)),
             "checksums: extra.weight: is an extra", "source: extra.weight: is an extra tensor"),
    Mutation("extra zero points", add(Q + "_zero_point", np.zeros((8, 2), np.int32)),
             f"checksums: {Q}_zero_point: is an extra",
             alone="structure: the layer's scheme has no such tensor"),
    Mutation("dense weight beside its codes", add(Q, np.ones((64, 64), np.float32)),
             f"checksums: {Q}: is an extra", alone=f"structure: {Q}: is stored both dense and quantized"),
    Mutation("layer left dense", _left_dense, f"checksums: {Q}: is an extra",
             alone=f"structure: {Q}: is stored dense, but config.json says"),
    Mutation("bits edited", weights(num_bits=8), CONFIG, alone="structure: but int8 group 32"),
    Mutation("group size edited", weights(group_size=64), CONFIG, alone="structure: but int4 group 64"),
    Mutation("made asymmetric", weights(symmetric=False), CONFIG, alone="structure: _zero_point: is missing"),
    Mutation("made symmetric", weights(symmetric=True), CONFIG, alone="structure: has no such tensor",
             base="asymmetric"),
    Mutation("unknown key in a group", weights(bits=4), CONFIG, alone="structure: unknown field `bits`"),
    Mutation("format edited", group(format="int-quantized"), CONFIG, alone="structure: format int-quantized"),
    Mutation("format left to a wrong guess", quantization(_weight_only_without_format), CONFIG,
             alone="structure: names no format", base="W8A8"),
    Mutation("targets edited", group(targets=["re:.*mlp"]), CONFIG, alone=LEFT_DENSE),
    Mutation("target broken", group(targets=["re:("]), CONFIG, alone="structure: not a valid regex"),
    Mutation("quantized layer ignored", quantization(lambda found: found["ignore"].append("re:.*q_proj")),
             CONFIG, alone=LEFT_DENSE),
    Mutation("ignore emptied", quantization(lambda found: found.update(ignore=[])), CONFIG,
             alone="structure: lm_head.weight: is stored dense"),
    Mutation("tied head not ignored", quantization(lambda found: found.update(ignore=[])), CONFIG,
             alone="structure: lm_head: is not stored", base="tied"),
    Mutation("status removed", quantization(lambda found: found.pop("quantization_status")), CONFIG,
             alone="structure: quantization_status is missing"),
    Mutation("activations made static", group(input_activations={"num_bits": 8, "strategy": "tensor"}),
             CONFIG, alone="structure: input_scale: is missing", base="W8A8"),
    Mutation("quantization_config removed",
             document("config.json", lambda found: found.pop("quantization_config")), CONFIG,
             alone="structure: no quantization_config says how"),
    Mutation("layer count edited", document("config.json", lambda found: found.update(num_hidden_layers=3)),
             CONFIG, "source: num_hidden_layers is 3, but 2", "structure: layer 2 is not stored"),
    Mutation("config cut short", write("config.json", b'{"model_type": '), CONFIG,
             alone="structure: config.json: is not valid JSON"),
    Mutation("config deleted", delete("config.json"), "checksums: config.json: is missing",
             alone="structure: no quantization_config says how"),
    Mutation("shard truncated", last_shard(lambda data: data[:-1]),
             "checksums: its header or its size has changed", alone="structure: is truncated"),
    Mutation("bytes appended", last_shard(lambda data: data + b"\0"), "checksums: its header or its size",
             alone="structure: has stray bytes"),
    Mutation("shard is an LFS pointer",
             last_shard(lambda _: b"version https://git-lfs.github.com/spec/v1\n"),
             "checksums: missing from the readable shards", alone="structure: git lfs pull"),
    Mutation("shard deleted", delete(FIRST_SHARD), f"checksums: {FIRST_SHARD}: is missing",
             alone=f"structure: {FIRST_SHARD}: is missing"),
    Mutation("shard from another run", _stale_shard, "checksums: its bytes have changed",
             "error_bound: its relative error"),
    Mutation("shards swapped", _swapped_shards, f"checksums: {FIRST_SHARD}: its header",
             alone="structure: lacks"),
    Mutation("header metadata edited", lambda release: replace_bytes(release.shards[0], b'"pt"', b'"tf"'),
             f"checksums: {FIRST_SHARD}: its header"),
    Mutation("stale single file wins",
             lambda release: shutil.copy(release.shards[1], release.out / "model.safetensors"),
             "checksums: model.safetensors: is a weight file that", alone="structure: remove the stale one"),
    Mutation("stale shard left over",
             lambda release: shutil.copy(release.shards[0], release.out / "model-00004-of-00004.safetensors"),
             "checksums: model-00004-of-00004.safetensors: is a weight file",
             alone="structure: remove the stale one"),
    Mutation("pickle added", write("old/pytorch_model.bin", b"x"),
             "checksums: old/pytorch_model.bin: is a weight"),
    Mutation("adapter added", write("adapter_config.json", b"{}"),
             "checksums: adapter_config.json: is a weight", alone="structure: adapter"),
    Mutation("index deleted", delete(INDEX_NAME), f"checksums: {INDEX_NAME}: is missing",
             alone=f"structure: {INDEX_NAME}: is missing"),
    Mutation("index misdirects",
             document(INDEX_NAME, lambda found: found["weight_map"].update({NORM: FIRST_SHARD})),
             f"checksums: {INDEX_NAME}: has changed", alone=f"structure: lacks {NORM}"),
    Mutation("index leaves the folder",
             document(INDEX_NAME, lambda found: found["weight_map"].update(x="../y")),
             f"checksums: {INDEX_NAME}: has changed", alone="structure: not a path inside"),
    Mutation("tokenizer edited", write("tokenizer.json", json.dumps({"version": "2.0"}).encode() + b"\n"),
             "checksums: tokenizer.json: has changed"),
    Mutation("tokenizer deleted", delete("tokenizer.json"), "checksums: tokenizer.json: is missing"),
    Mutation("manifest edited",
             lambda release: replace_bytes(release.out / "qz_manifest.json", b"int4", b"int8"),
             "checksums: qz_manifest.json: is damaged"),
    Mutation("manifest emptied", write("qz_manifest.json", b""), "checksums: qz_manifest.json: is damaged"),
]
# fmt: on

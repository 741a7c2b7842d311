"""Quantized checkpoints as other tools write them, made with numpy alone."""

import json

import ml_dtypes
import numpy as np

from tests.support.checkpoints import read_tensors, write_llama, write_tensors

FP8 = ml_dtypes.float8_e4m3fn


def write_fp8_blocks(folder, block=(48, 40), scale_dtype=np.float32, leaf="weight_scale_inv", **settings):
    """A Llama in FP8 blocks with ragged edges, and all its scales in the last shard.

    Returns the F32 values that it stands for.
    """
    write_llama(folder)
    config, dense = json.loads((folder / "config.json").read_text()), read_tensors(folder)
    (folder / "model.safetensors").unlink()
    random, stored, scales, values = np.random.default_rng(2), {}, {}, {}
    for name, tensor in dense.items():
        stored[name], values[name] = tensor, tensor.astype(np.float32)
        if not name.endswith(("proj.weight", "lm_head.weight")):
            continue
        grid = [-(-size // step) for size, step in zip(tensor.shape, block, strict=True)]
        if scale_dtype == np.float32:
            factors = stored_scales = random.uniform(2e-4, 4e-4, grid).astype(np.float32)
        else:
            exponents = random.integers(114, 117, grid).astype(np.uint8)
            factors, stored_scales = np.exp2(exponents - np.float32(127)), exponents.view(scale_dtype)
        spread = factors.repeat(block[0], 0).repeat(block[1], 1)[: tensor.shape[0], : tensor.shape[1]]
        stored[name] = np.clip(values[name] / spread, -448, 448).astype(FP8)
        scales[name.removesuffix("weight") + leaf] = stored_scales
        values[name] = stored[name].astype(np.float32) * spread
    usual = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": list(block)}
    write_tensors(folder, stored | scales, config | {"quantization_config": usual | settings}, shards=2)
    return values


def compressed_config(group, **settings):
    """A config with one group, for every Linear."""
    usual = {"quant_method": "compressed-tensors", "quantization_status": "compressed"}
    groups = {"group_0": {"targets": ["Linear"], **group}}
    return {"dtype": "float32", "quantization_config": usual | {"config_groups": groups} | settings}


def int8_layer(module, shape=(4, 8)):
    """The tensors of one `int-quantized` layer with a scale for each channel."""
    codes = np.random.default_rng(3).integers(-128, 128, shape).astype(np.int8)
    scales = np.linspace(0.5, 2, shape[0], dtype=np.float32)[:, None]
    return {f"{module}.weight": codes, f"{module}.weight_scale": scales}


INT8_GROUP = {"format": "int-quantized", "weights": {"strategy": "channel"}}

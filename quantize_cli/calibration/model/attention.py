"""Faster attention for the passes that calibration makes. The model's own code still asks torch for it."""

import ctypes
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from quantize_cli.numerics.elements import BF16, F32
from quantize_cli.numerics.native import kernel
from quantize_cli.numerics.records import (
    LANES,
    QUERIES_AT_ONCE,
    Attention,
    DenseTile,
    Heads,
    aligned_empty,
    grid_of,
)

_ELEMENTS = {torch.float32: F32, torch.bfloat16: BF16}
_KNOWN_OPTIONS = {"is_causal", "scale", "enable_gqa"}


class FastAttention(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        options = kwargs or {}
        if func is nn.functional.scaled_dot_product_attention and len(args) == 3:
            return (_by_kernel if _suits_kernel(options, *args) else _by_torch)(*args, **options)
        return func(*args, **options)


def _suits_kernel(options: dict[str, Any], query: Tensor, key: Tensor, value: Tensor) -> bool:
    """The kernel checks no bounds, and knows no mask but the causal one."""
    if any(isinstance(one, Tensor) or one for name, one in options.items() if name not in _KNOWN_OPTIONS):
        return False
    if not all(_is_plain(one) and one.dtype == query.dtype for one in (query, key, value)):
        return False
    (samples, heads, tokens, width), (_, key_heads, keys, _) = query.shape, key.shape
    return (
        key.shape == (samples, key_heads, keys, width)
        and value.shape[:3] == key.shape[:3]
        and (heads % key_heads == 0 if options.get("enable_gqa") else heads == key_heads)
        and (tokens == keys or not options.get("is_causal"))
        # One token's attention waits for memory. For many, AMX multiplies faster than vectors can.
        and (tokens == 1 or not _has_amx())
        and _on_torch_threads() is not None
    )


def _is_plain(tensor: Tensor) -> bool:
    is_readable = type(tensor) is Tensor and tensor.is_cpu and tensor.dtype in _ELEMENTS
    has_heads = tensor.dim() == 4 and tensor.numel() > 0
    return (
        is_readable
        and has_heads
        and not tensor.requires_grad
        and tensor.stride(3) == 1
        and not tensor.shape[3] % LANES
    )


@cache
def _has_amx() -> bool:
    return bool(torch.cpu.get_capabilities().get("amx_bf16"))


def _by_kernel(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    is_causal: bool = False,
    scale: float | None = None,
    **_: Any,
) -> Tensor:
    (samples, heads, tokens, width), keys = query.shape, key.shape[2]
    output = query.new_empty(samples, tokens, heads, value.shape[3]).transpose(1, 2)
    threads, claims = torch.get_num_threads(), np.zeros(2, np.int64)
    size = QUERIES_AT_ONCE * (LANES * (LANES + 2) + width + value.shape[3] + keys // LANES * LANES)
    rooms = aligned_empty(threads * size, np.float32)
    rooms.fill(0)
    task = Attention(
        *map(_heads, (query, key, value, output)),
        *(samples, is_causal, size, rooms.ctypes.data, claims.ctypes.data),
        width**-0.5 if scale is None else scale,
    )
    _on_torch_threads()(kernel("attention.attend"), ctypes.byref(task), threads, 0)
    return output


@cache
def _on_torch_threads() -> Any:
    """OpenMP's call for a parallel region, or None. torch's threads spin, and would starve any of ours."""
    return getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)


def _heads(tensor: Tensor) -> Heads:
    tile = DenseTile(grid_of(_ELEMENTS[tensor.dtype]), tensor.data_ptr())
    return Heads(tile, *tensor.shape[1:], *tensor.stride()[:3])


def _by_torch(query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
    """For one token, heads that share their keys become the rows of one head, which reads those once."""
    mask = options.get("attn_mask")
    is_alike_for_heads = not options.get("is_causal") and (mask is None or mask.shape[1:3] == (1, 1))
    if query.dim() != 4 or query.shape[2] != 1 or not is_alike_for_heads:
        return nn.functional.scaled_dot_product_attention(query, key, value, **options)
    rows = query.reshape(len(query), key.shape[1], -1, query.shape[3])
    output = nn.functional.scaled_dot_product_attention(rows, key, value, **options)
    return output.reshape(*query.shape[:3], -1)

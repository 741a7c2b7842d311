"""How a model takes its key-value cache, and one that grows in place, for writing text fast."""

import inspect
import re
from typing import Any

from torch import Tensor, nn
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from quantize_cli.models.scales import CACHE_SITES

_KEYWORDS = ("cache", "past_key_values")
"""transformers 5.24 renamed the second to the first. A model swallows the wrong one without a word."""
_IGNORING_THE_CACHE = ("Llama4VisionAttention",)
"""These take a cache and never touch it."""


def cache_keyword(model_class: Any) -> str | None:
    """The argument of `forward` that takes a `Cache`. Some models give its name to a state of their own."""
    parameters = inspect.signature(model_class.forward).parameters
    named = (parameters[name] for name in _KEYWORDS if name in parameters)
    return next((one.name for one in named if not re.search(r"dict\[|xLSTM", str(one.annotation))), None)


def ignores_cache(module: nn.Module) -> bool:
    return type(module).__name__ in _IGNORING_THE_CACHE


def idle_cache_scales(model: nn.Module) -> set[str]:
    """Those that transformers looks for under a quantized cache, and never uses."""
    idle = (name for name, module in model.named_modules() if ignores_cache(module))
    return {f"{name}.{site}_scale" for name in idle for site in CACHE_SITES}


def has_attention(config: Any) -> bool:
    """Whether any layer caches keys and values. A pure state-space model takes a `Cache` too."""
    layers = DynamicCache(config=config).layers
    return not layers or any(isinstance(layer, DynamicLayer) for layer in layers)


def preallocated_cache(config: Any, length: int) -> Any:
    """A cache that keeps `length` tokens. A model that has a sliding window applies that through its mask."""
    cache, plain = DynamicCache(config=config), (DynamicLayer, DynamicSlidingWindowLayer)
    cache.layers = [_PreallocatedLayer(length) if type(layer) in plain else layer for layer in cache.layers]
    return cache


class _PreallocatedLayer(DynamicLayer):  # type: ignore[misc]
    """Grows in place. The usual layer copies all keys and values for each token, which doubles the time."""

    def __init__(self, length: int) -> None:
        super().__init__()
        self._length, self._used = length, 0
        self._rooms: list[Tensor] = []

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        if not self._rooms:
            self.lazy_initialization(keys, values)
            self._rooms = [
                new.new_empty(*new.shape[:2], self._length, new.shape[3]) for new in (keys, values)
            ]
        start, self._used = self._used, self._used + keys.shape[2]
        for room, new in zip(self._rooms, (keys, values), strict=True):
            room[:, :, start : self._used] = new
        self.keys, self.values = (room[:, :, : self._used] for room in self._rooms)
        return self.keys, self.values

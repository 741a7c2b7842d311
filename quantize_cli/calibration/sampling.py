"""The model writes its own text (self-calibration, arXiv 2410.17170)."""

from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from quantize_cli.calibration.attention import SharedKeyAttention
from quantize_cli.calibration.stages import WRITE_TEXT, Progress
from quantize_cli.calibration.text import opening_tokens
from quantize_cli.errors import InvalidValueError

CALIBRATION_SEED, VALIDATION_SEED, TRAINING_SEED = 1, 2, 3
"""They differ, so that a model is never judged on the text that it was fitted to."""
WINDOWS_AT_ONCE = 64


def write_windows(
    model: Any, tokenizer: Any | None, count: int, length: int, seed: int, progress: Progress
) -> Tensor:
    """Each window is sampled at temperature 1 from a random first token, and holds no special token."""
    embedding = model.get_input_embeddings().weight
    allowed = _ordinary_tokens(model.config, tokenizer, len(embedding))
    opening = torch.tensor(opening_tokens(tokenizer), dtype=torch.long)
    # The CPU draws every random number, so that the device does not change them.
    generator = torch.Generator().manual_seed(seed)
    draws = torch.rand(count, length, generator=generator).to(embedding.device)
    windows = torch.empty(count, length, dtype=torch.long, device=embedding.device)
    windows[:, : len(opening)] = opening
    barred = allowed.float().log().to(embedding.device)
    for first in range(0, count, WINDOWS_AT_ONCE):
        batch, cache, seen = windows[first : first + WINDOWS_AT_ONCE], _roomy_cache(model.config, length), 0
        logits = barred.expand(len(batch), -1)
        for position in range(len(opening), length):
            if position > len(opening):
                with SharedKeyAttention():
                    output = model(batch[:, seen:position], past_key_values=cache, use_cache=True)
                logits, seen = output.logits[:, -1].float().add_(barred), position
            batch[:, position] = _sample(logits, draws[first : first + len(batch), position])
            progress(WRITE_TEXT, first * length + len(batch) * (position + 1), count * length)
    return windows.cpu()


def _sample(logits: Tensor, draws: Tensor) -> Tensor:
    """One draw for each row is much cheaper than `multinomial`, which takes one for each token."""
    cumulative = logits.softmax(-1).cumsum_(-1)
    if not cumulative[:, -1].isfinite().all():
        raise InvalidValueError("the model's own output is not finite, so the source is damaged")
    return torch.searchsorted(cumulative, ((1 - draws) * cumulative[:, -1])[:, None])[:, 0]


def _ordinary_tokens(config: Any, tokenizer: Any | None, vocabulary: int) -> Tensor:
    special: list[int] = []
    for name in ("bos_token_id", "eos_token_id", "pad_token_id"):
        stated = getattr(config, name, None)
        special += [stated] if isinstance(stated, int) else stated or []
    if tokenizer is not None:
        added = getattr(tokenizer, "added_tokens_decoder", {})
        special += [*tokenizer.all_special_ids, *(number for number, one in added.items() if one.special)]
        special += range(len(tokenizer), vocabulary)  # Rows that only pad the embedding.
    return ~torch.isin(torch.arange(vocabulary), torch.tensor(special, dtype=torch.long))


def _roomy_cache(config: Any, length: int) -> Any:
    """It keeps every token. A model that has a sliding window applies that through its mask."""
    cache, plain = DynamicCache(config=config), (DynamicLayer, DynamicSlidingWindowLayer)
    cache.layers = [_RoomyLayer(length) if type(layer) in plain else layer for layer in cache.layers]
    return cache


class _RoomyLayer(DynamicLayer):  # type: ignore[misc]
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

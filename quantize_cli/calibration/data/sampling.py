"""The model writes its own text (self-calibration, arXiv 2410.17170)."""

import inspect
from collections.abc import Container, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from quantize_cli.calibration.data.openings import Opening
from quantize_cli.calibration.data.text import opening_tokens
from quantize_cli.calibration.footprint import WRITTEN_TOGETHER
from quantize_cli.calibration.model.attention import FastAttention
from quantize_cli.calibration.model.decoding import cache_keyword, preallocated_cache
from quantize_cli.calibration.model.internals import forget_positions
from quantize_cli.errors import InvalidValueError
from quantize_cli.progress import WRITE_TEXT, Progress

CALIBRATION_SEED, VALIDATION_SEED, TRAINING_SEED = 1, 2, 3
"""They differ, so that a model is never judged on the text that it was fitted to."""
BATCH_SIZE = WRITTEN_TOGETHER
_UNWRITTEN = -1


def generate_samples(
    model: Any,
    tokenizer: Any | None,
    count: int,
    length: int,
    seed: int,
    progress: Progress,
    openings: Sequence[Opening] = (Opening(),),
) -> Tensor:
    """Write each sample at temperature 1, from the `openings` in turn. An empty one is a random token."""
    embedding = model.get_input_embeddings().weight
    allowed = _ordinary_tokens(model.config, tokenizer, len(embedding))
    opening = torch.tensor(opening_tokens(tokenizer), dtype=torch.long)
    # The CPU draws every random number, so that the device does not change them.
    generator = torch.Generator().manual_seed(seed)
    draws = torch.rand(count, length, generator=generator).to(embedding.device)
    samples = torch.full((count, length), _UNWRITTEN)
    samples[:, : len(opening)] = opening
    masks = allowed.repeat(len(openings), 1)
    for kind, (tokens, special) in enumerate(openings):
        samples[kind :: len(openings), : len(tokens)] = torch.tensor(tokens, dtype=torch.long)
        masks[kind, torch.tensor(special, dtype=torch.long)] = True
    samples = samples.to(embedding.device)
    for first in range(0, count, BATCH_SIZE):
        batch, seen = samples[first : first + BATCH_SIZE], 0
        cache = {str(cache_keyword(type(model))): preallocated_cache(model.config, length)}
        kinds = torch.arange(first, first + len(batch)) % len(openings)
        logits = barred = masks[kinds].float().log().to(embedding.device)
        for position in range(len(opening), length):
            if position > len(opening):
                with FastAttention():
                    output = model(batch[:, seen:position], use_cache=True, **cache)
                logits, seen = output.logits[:, -1].float().add_(barred), position
            drawn = _draw(logits, draws[first : first + len(batch), position])
            batch[:, position] = drawn.where(batch[:, position] == _UNWRITTEN, batch[:, position])
            progress(WRITE_TEXT, first * length + len(batch) * (position + 1), count * length)
    return samples.cpu()


def generate_answer(model: Any, tokenizer: Any, prompt: Mapping[str, Any], length: int, seed: int) -> Tensor:
    """Go on from one prompt in the same way. `generate` knows how a picture changes positions and masks."""
    allowed = _ordinary_tokens(model.config, tokenizer, len(model.get_input_embeddings().weight))
    barred = allowed.float().log().to(prompt["input_ids"].device)
    draws = iter(torch.rand(length, 1, generator=torch.Generator().manual_seed(seed)).to(barred.device))

    def choose(_tokens: Tensor, logits: Tensor) -> Tensor:
        chosen = _draw(logits + barred, next(draws))
        return torch.zeros_like(logits).scatter_(1, chosen[:, None], 1.0)

    options = {"max_new_tokens": length, "min_new_tokens": length, "do_sample": False, "use_cache": True}
    written: Tensor = model.generate(**prompt, **options, logits_processor=[choose])
    return written[:, -length:].cpu()


def greedy_answer(model: Any, prompt: list[int], length: int, endings: Container[int]) -> list[int]:
    """The likeliest token, again and again. `generate` would add the penalties of the model's settings."""
    options = {str(cache_keyword(type(model))): preallocated_cache(model.config, len(prompt) + length)}
    if "logits_to_keep" in inspect.signature(type(model).forward).parameters:
        options["logits_to_keep"] = 1
    answer, place = list[int](), model.get_input_embeddings().weight.device
    forget_positions(model)
    while len(answer) < length:
        unseen = torch.tensor([answer[-1:] or prompt], device=place)
        if (token := int(model(unseen, use_cache=True, **options).logits[0, -1].argmax())) in endings:
            break
        answer.append(token)
    return answer


def _draw(logits: Tensor, draws: Tensor) -> Tensor:
    """A token for each row, from one random number. `multinomial` would take one for each logit."""
    cumulative = logits.softmax(-1).cumsum_(-1)
    if not cumulative[:, -1].isfinite().all():
        raise InvalidValueError("the model's own output is not finite, so the source is damaged")
    return torch.searchsorted(cumulative, ((1 - draws) * cumulative[:, -1])[:, None])[:, 0]


def _ordinary_tokens(config: Any, tokenizer: Any | None, vocabulary: int) -> Tensor:
    special: list[int] = []
    text = config.get_text_config()
    marks = [getattr(text, name, None) for name in ("bos_token_id", "eos_token_id", "pad_token_id")]
    if text is not config:  # A multimodal model has placeholders for pictures and sounds.
        marks += [one for name, one in vars(config).items() if name.endswith(("_token_id", "_token_index"))]
    for stated in marks:
        special += [stated] if isinstance(stated, int) else stated or []
    if tokenizer is not None:
        added = getattr(tokenizer, "added_tokens_decoder", {})
        special += [*tokenizer.all_special_ids, *(number for number, one in added.items() if one.special)]
        special += range(len(tokenizer), vocabulary)  # Rows that only pad the embedding.
    return ~torch.isin(torch.arange(vocabulary), torch.tensor(special, dtype=torch.long))

"""How the model's predictions answer to each layer's outputs, from one pass forward and back."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial

import torch
from torch import Tensor, nn

from quantize_cli.calibration.decoders import Decoder
from quantize_cli.calibration.stages import Progress

Watcher = Callable[[nn.Module, Tensor, Tensor], None]
"""It takes a layer, its inputs, and the gradients of its outputs. Both are [tokens, features]."""


def watch_gradients(
    decoder: Decoder,
    layers: Iterable[nn.Module],
    windows: Tensor,
    watcher: Watcher,
    stage: str,
    progress: Progress,
) -> None:
    """The labels are the model's own choices, so the gradients' second moments are its Fisher information."""
    place, generator = decoder.device.place, torch.Generator().manual_seed(0)

    def report(module: nn.Module, inputs: Tensor, gradients: Tensor) -> None:
        watcher(module, inputs.flatten(0, -2), gradients.flatten(0, -2))

    def watch(module: nn.Module, inputs: tuple[Tensor], output: Tensor) -> None:
        output.requires_grad_().register_hook(partial(report, module, inputs[0].detach()))

    with decoder.whole(), ExitStack() as hooks, torch.enable_grad():
        for module in layers:
            hooks.enter_context(module.register_forward_hook(watch))
        embedding = decoder.model.get_input_embeddings()  # type: ignore[operator]
        hooks.enter_context(embedding.register_forward_hook(lambda *call: call[2].requires_grad_().clone()))
        for done, window in enumerate(windows, start=1):
            logits = decoder.model(window[None].to(place), use_cache=False).logits[0].float()
            draws = torch.rand(len(logits), 1, generator=generator).to(place)
            cumulative = logits.detach().softmax(-1).cumsum_(-1)
            labels = torch.searchsorted(cumulative, draws * cumulative[:, -1:])[:, 0]
            nn.functional.cross_entropy(logits, labels, reduction="sum").backward()
            progress(stage, done * len(window), windows.numel())

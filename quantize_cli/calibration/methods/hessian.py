"""What a layer's inputs say about its weight: which errors matter, and what earlier layers got wrong."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from quantize_cli.errors import InvalidValueError

LEAST_DAMPING = 0.02
SAMPLING_DAMPING = 0.3
"""Times columns over tokens, since fewer tokens give a noisier estimate. Both are shares of H's diagonal."""
ORDINARY_ENERGY = 4.0
"""In times the median token's. Massive activations reach thousands, and must not set the damping."""
OUTLIER_ENERGY = 256.0
"""The most that an outlier token counts for. They share a few directions, but more would hide the rest."""
HESSIAN_BANDS = 6


class Factored(NamedTuple):
    act_order: Tensor
    """The columns from the least important to the most."""
    hessian: Tensor
    """H + λI, in that order."""
    cholesky: Tensor
    """Its lower factor."""


class LayerInputs:
    """Batches of X, which the original model gives a layer, and of Y, which the one quantized so far does.

    All sums are in units of the mean diagonal of H = YᵀY over ordinary tokens. A batch's products are
    taken in its own precision, and summed in F32. `importance` has one number for each token.
    """

    def __init__(
        self,
        original: Sequence[Tensor],
        quantized: Sequence[Tensor],
        name: str,
        importance: Tensor | None,
        damping: float = LEAST_DAMPING,
    ) -> None:
        self.original, self.quantized = original, quantized
        energies = [batch.flatten(0, -2).float().square().mean(1, keepdim=True) for batch in quantized]
        every = torch.cat(energies)
        if not every.isfinite().all():
            raise InvalidValueError(f"the inputs of {name} are not finite, so the source is damaged")
        importance = torch.ones_like(every) if importance is None else importance.to(every)[:, None]
        typical = every.median().clamp(min=every.max() * 1e-9 + 1e-30)
        total = (importance * every.minimum(ORDINARY_ENERGY * typical)).sum().clamp(min=1e-30)
        weights = importance * (OUTLIER_ENERGY * typical / every).clamp(max=1) / total
        self._token_scales = weights.sqrt().to(quantized[0].dtype).split([len(one) for one in energies])
        self._tokens, self._damping = len(every), damping
        self._groups: object = None
        self._factored: Factored | None = None
        self._input_error: Tensor | None = None

    @cached_property
    def hessian(self) -> Tensor:
        columns = self.quantized[0].shape[-1]
        hessian = torch.zeros(columns, columns, device=self.quantized[0].device)
        band = max(columns // HESSIAN_BANDS, 192)
        for rows in self._weighted(self.quantized):
            for start in range(0, columns, band):  # It is symmetric, so one triangle is enough.
                hessian[start : start + band, start:] += rows[:, start : start + band].T @ rows[:, start:]
        return hessian.triu() + hessian.triu(1).T

    def factored(self, groups: Tensor | None = None) -> Factored:
        """H for a solver. The columns in each row of `groups` stay together."""
        key = None if groups is None else groups.tolist()
        if self._factored is None or key != self._groups:  # q, k and v share it.
            self._factored = None
            order = _act_order(self.hessian.diagonal(), groups)
            damped = self.hessian[order][:, order]
            damped.diagonal().add_(self._damping + SAMPLING_DAMPING * len(damped) / self._tokens)
            while (attempt := torch.linalg.cholesky_ex(damped)).info:  # Rounding has outweighed λ.
                damped.diagonal().mul_(1.01).add_(LEAST_DAMPING)
            self._groups, self._factored = key, Factored(order, damped, attempt.L)
        return self._factored

    def inherited_error(self, weight: Tensor, outputs: Sequence[Tensor] | None) -> Tensor:
        """W (X - Y)ᵀ Y. With the `outputs` X Wᵀ at hand, that is cheaper for a layer that narrows."""
        if self._input_error is None:
            # The cheapest way is a small difference of large sums, which BF16 is too coarse for.
            if outputs is not None and outputs[0].dtype == torch.float32:
                return self._against_inputs(outputs, len(weight)).sub_(weight @ self.hessian)
            gaps = (x - y for x, y in zip(self.original, self.quantized, strict=True))
            if 2 * len(weight) < len(self.hessian) and outputs is not None:
                rounded = weight.to(outputs[0].dtype)
                return self._against_inputs((gap @ rounded.T for gap in gaps), len(weight))
            self._input_error = self._against_inputs(gaps, len(self.hessian))
        return weight @ self._input_error

    def _against_inputs(self, batches: Iterable[Tensor], width: int) -> Tensor:
        total = self.hessian.new_zeros(width, len(self.hessian))
        for batch, inputs in zip(self._weighted(batches), self._weighted(self.quantized), strict=True):
            total += batch.T @ inputs
        return total

    def _weighted(self, batches: Iterable[Tensor]) -> Iterator[Tensor]:
        return (batch.flatten(0, -2) * one for batch, one in zip(batches, self._token_scales, strict=True))


def _act_order(diagonal: Tensor, groups: Tensor | None) -> Tensor:
    """By ascending diagonal of H. Groups go by their sums, and keep that order within."""
    if groups is None:
        return diagonal.argsort(stable=True)
    within = groups.gather(1, diagonal[groups].argsort(dim=1, stable=True))
    return within[diagonal[groups].sum(1).argsort(stable=True)].flatten()

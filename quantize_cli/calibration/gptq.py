"""Round a weight so that its layer's outputs stay close to the original's (GPTQ, arXiv 2210.17323)."""

import torch
from torch import Tensor

from quantize_cli.calibration.grids import Grid, fit_grid, nearest_level
from quantize_cli.calibration.limits import LARGEST_CORRECTION
from quantize_cli.calibration.moments import Moments
from quantize_cli.numerics.elements import Element
from quantize_cli.numerics.schemes import Scheme

CORRECTION_SHARE = 0.5
"""Of the least-squares correction for earlier layers' errors. All of it would fit the text's noise too."""
COLUMNS_AT_ONCE = 32
SWEEPS = 1


def solve(
    weight: Tensor, drift: Tensor, moments: Moments, scheme: Scheme, global_scale: float, *, transposed: bool
) -> tuple[Grid, Tensor]:
    """The grid and levels of `weight`, which is [outputs, inputs]; the other way round if `transposed`."""

    def flip(matrix: Tensor) -> Tensor:
        return matrix.T if transposed else matrix

    order, factor = moments.rising, moments.factor
    back = order.argsort()
    correction = CORRECTION_SHARE * torch.cholesky_solve(drift.T[order], factor)
    correction *= (LARGEST_CORRECTION * weight.norm() / correction.norm().clamp(min=1e-30)).clamp(max=1)
    # From here on a row holds one input's weights, so that each step reads and writes adjacent memory.
    target = correction.add_(weight.T[order]).contiguous()
    # What an error costs once the columns that follow it have made up for it.
    importance = factor.diagonal().square()[back]
    grid = fit_grid(flip(target[back].T).contiguous(), flip(importance[None]), scheme, global_scale)
    steps, zero_points = (flip(grid.spread(one)).T[order] for one in (grid.steps, grid.zero_points))
    levels = _round_with_feedback(target, steps, zero_points, factor, scheme.element)
    for _ in range(SWEEPS):
        _revisit(levels, target, steps, zero_points, moments.damped, scheme.element)
    return grid, flip(levels[back].T).contiguous()


def _round_with_feedback(
    target: Tensor, steps: Tensor, zero_points: Tensor, factor: Tensor, element: Element
) -> Tensor:
    """From the last row to the first, each is rounded after it has taken up the errors before it."""
    feedback = (factor / factor.diagonal()).tril_(-1)
    levels, errors = torch.empty_like(target), torch.empty_like(target)
    for stop in range(len(target), 0, -COLUMNS_AT_ONCE):
        start = max(stop - COLUMNS_AT_ONCE, 0)
        wanted = torch.addmm(target[start:stop], feedback[stop:, start:stop].T, errors[stop:])
        for row in reversed(range(start, stop)):
            step = steps[row]
            levels[row] = level = nearest_level(wanted[row - start] / step, zero_points[row], element)
            error = torch.addcmul(target[row], level, step, value=-1, out=errors[row])
            wanted[: row - start].addr_(feedback[row, start:row], error)
    return levels


def _revisit(
    levels: Tensor, target: Tensor, steps: Tensor, zero_points: Tensor, damped: Tensor, element: Element
) -> None:
    """Round each row again, now that all the others are known. The error can only fall."""
    pull = damped / damped.diagonal()[:, None]
    errors = target - levels * steps
    for stop in range(len(target), 0, -COLUMNS_AT_ONCE):
        start = max(stop - COLUMNS_AT_ONCE, 0)
        moves = pull[start:stop] @ errors
        for row in reversed(range(start, stop)):
            step = steps[row]
            level = nearest_level(levels[row].addcdiv(moves[row - start], step), zero_points[row], element)
            change = (level - levels[row]).mul_(step)
            levels[row] = level
            errors[row] -= change
            moves[: row - start].addr_(pull[start:row, row], change, alpha=-1)

"""`target-bits`: spend an average number of bits where they lower the divergence most."""

import heapq
import math
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache

from quantize_cli.compressed.encodings import Encoding, stored_suffixes
from quantize_cli.compressed.weights import Weight
from quantize_cli.errors import PlanRefusedError
from quantize_cli.numerics.blocks import Shape
from quantize_cli.numerics.schemes import Scheme
from quantize_cli.planning.choosing import Team
from quantize_cli.planning.fitting import Choice
from quantize_cli.planning.layers import Layer

Estimate = Callable[[Weight, Sequence[Scheme]], list[float]]
"""The KL that a weight would add under each scheme. It runs the model."""


def spend_bits(teams: Sequence[Team], target: float, estimate: Estimate) -> dict[Layer, Choice]:
    """A choice for each quantized layer. Those whose scheme a rule sets count towards the average too."""
    teams = [team for team in teams if team.candidates[-1].encoding]
    if not teams:
        return {}
    encodings = [[choice.encoding for choice in team.candidates if choice.encoding] for team in teams]
    sizes = [
        [sum(_size(layer.weight.shape, encoding) for layer in team.layers) for encoding in options]
        for team, options in zip(teams, encodings, strict=True)
    ]
    count = sum(layer.weight.count for team in teams for layer in team.layers)
    budget, least = math.floor(target * count / 8), sum(map(min, sizes))
    if least > budget:
        raise PlanRefusedError(
            f"--target-bits {target:g} is out of reach: the narrowest schemes that the rules and the runtime "
            f"allow take {math.ceil(800 * least / count) / 100:.2f} bits for each quantized weight; raise it"
        )
    costs = [_costs(team, options, estimate) for team, options in zip(teams, encodings, strict=True)]
    return {
        layer: team.candidates[index]
        for team, index in zip(teams, allocate(sizes, costs, budget), strict=True)
        for layer in team.layers
    }


def allocate(sizes: Sequence[Sequence[int]], costs: Sequence[Sequence[float]], budget: int) -> list[int]:
    """One option from each list. From the smallest, it always takes the step that gains most for its size."""
    options = [list(zip(*pair, strict=True)) for pair in zip(sizes, costs, strict=True)]
    chosen = [own.index(min(own)) for own in options]
    room = budget - sum(map(min, sizes))
    steps: list[tuple[float, int, int]] = []

    def offer(team: int) -> None:
        size, cost = options[team][chosen[team]]
        affordable = [
            ((new_cost - cost) / max(new_size - size, 1), team, index)
            for index, (new_size, new_cost) in enumerate(options[team])
            if new_size - size <= room and new_cost < cost
        ]
        if affordable:
            heapq.heappush(steps, min(affordable))

    for team in range(len(options)):
        offer(team)
    while steps:
        _, team, index = heapq.heappop(steps)
        if (growth := sizes[team][index] - sizes[team][chosen[team]]) <= room:
            chosen[team], room = index, room - growth
        offer(team)
    return chosen


def unspent(choices: Mapping[Layer, Choice], target: float) -> list[str]:
    """A warning if the choices fall well short of the target, as when every layer is at its widest."""
    stored = [(layer.weight, choice.encoding) for layer, choice in choices.items() if choice.encoding]
    size = sum(_size(weight.shape, encoding) for weight, encoding in stored)
    bits = 8 * size / max(sum(weight.count for weight, _ in stored), 1)
    if not stored or bits > target - 0.25:
        return []
    return [f"--target-bits {target:g} gives {bits:.2f} bits, as no wider scheme both fits and helps"]


def _costs(team: Team, encodings: Sequence[Encoding], estimate: Estimate) -> list[float]:
    if len(encodings) == 1:
        return [0.0]
    by_layer = (estimate(layer.weight, [one.scheme for one in encodings]) for layer in team.layers)
    return [math.fsum(costs) for costs in zip(*by_layer, strict=True)]


@lru_cache(maxsize=4096)
def _size(shape: Shape, encoding: Encoding) -> int:
    return sum(spec.size for spec in stored_suffixes(shape, encoding).values())

"""A choice for every layer: kept, fitted to its rule's scheme, or given the fewest bits that suffice."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache

from quantize_cli.compressed.weights import Weight
from quantize_cli.numerics.schemes import Method, Scheme
from quantize_cli.planning.assignment import guards
from quantize_cli.planning.fitting import Choice, Fitter
from quantize_cli.planning.layers import Layer, subject
from quantize_cli.planning.objections import limit_for
from quantize_cli.planning.policy import Rule
from quantize_cli.planning.roles import Kind

Measure = Callable[[Sequence[tuple[Weight, Scheme]], Method], list[float]]
"""The SQNR in decibels of each weight under its scheme. It reads the weights."""


@dataclass(slots=True, eq=False)
class Team:
    """Layers that must share a scheme."""

    layers: list[Layer]
    candidates: tuple[Choice, ...]
    """Narrowest first. There are several only under `min-sqnr` and `target-bits`."""
    adapts: bool


def form_teams(rules: Mapping[Layer, Rule], fitter: Fitter) -> tuple[dict[Layer, Choice], list[Team]]:
    """Each layer's widest candidate, and the teams of those that are to be quantized."""
    policy = fitter.policy

    @cache
    def kept(kind: Kind, rule: Rule) -> Choice:
        reasons = [guard.reason for guard in guards(kind, policy.runtime)]
        return Choice(None, reasons[0] if reasons else "kept on request", rule.name)

    @cache
    def candidates(kinds: tuple[Kind, ...], rule: Rule) -> tuple[Choice, ...]:
        fitted = [fitter.fit(kinds, request, rule.name) for request in rule.requests]
        loadable = tuple(choice for choice in fitted if "no" not in _doubts(kinds, choice, fitter))
        if policy.target_bits is not None:
            loadable = tuple(choice for choice in loadable if not _doubts(kinds, choice, fitter)) or loadable
            # A fallback only repeats another candidate, unless the user's own group does not fit.
            loadable = tuple(choice for choice in loadable if not choice.is_fallback) or loadable
        return loadable or (fitted[-1],)

    choices: dict[Layer, Choice] = {}
    members: dict[tuple[Hashable, Rule], list[Layer]] = defaultdict(list)
    one_expert_scheme = "transformers" in policy.loaders
    for layer, rule in rules.items():
        choices[layer] = kept(layer.kind, rule)
        if rule.requests:
            block = layer.expert_block
            members[(one_expert_scheme or block) if block else layer.fused_set or layer, rule].append(layer)
    teams = []
    for (_, rule), layers in members.items():
        kinds = tuple(dict.fromkeys(layer.kind for layer in layers))
        teams.append(Team(layers, candidates(kinds, rule), adapts=len(rule.requests) > 1))
        choices.update(dict.fromkeys(layers, teams[-1].candidates[-1]))
    return choices, teams


def adapt_widths(
    teams: Sequence[Team], fitter: Fitter, measure: Measure, warnings: list[str]
) -> dict[Layer, Choice]:
    """The narrowest candidate of each team with which all its layers reach `min-sqnr`."""
    goal = fitter.policy.min_sqnr or 0.0
    chosen: dict[Layer, Choice] = {}
    missing: list[Layer] = []
    waiting = [team for team in teams if team.candidates[0].encoding]
    attempt = 0
    while waiting:
        tried = [(team, team.candidates[attempt]) for team in waiting]
        batch = [
            (layer.weight, choice.encoding.scheme)
            for team, choice in tried
            for layer in team.layers
            if choice.encoding
        ]
        figures = iter(measure(batch, fitter.policy.method_without_data))
        attempt, waiting = attempt + 1, []
        for team, choice in tried:
            worst = min([next(figures) for _ in team.layers])
            if worst >= goal:
                chosen |= dict.fromkeys(team.layers, choice)
            elif attempt < len(team.candidates):
                waiting.append(team)
            elif team.adapts:
                reason = f"no width that loads reaches {goal:g} dB"
                chosen |= dict.fromkeys(
                    team.layers, replace(choice, encoding=None, reason=reason, is_fallback=False)
                )
            else:
                missing += team.layers
    if missing:
        warnings.append(
            f"{subject(missing)}: the scheme that a rule sets stays under {goal:g} dB, "
            f"so qz validate --min-sqnr {goal:g} will fail"
        )
    return chosen


def _doubts(kinds: Sequence[Kind], choice: Choice, fitter: Fitter) -> set[str]:
    """The loaders' verdicts on the choice, other than "yes"."""
    if choice.encoding is None:
        return {"no"}
    limits = (
        limit_for(runtime, kind, choice.encoding, fitter.outline)
        for runtime in fitter.policy.loaders
        for kind in kinds
    )
    return {limit.loads for limit in limits if limit}

"""Flags and a policy file, checked and merged into one ordered list of rules."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from quantize_cli.errors import PolicyError
from quantize_cli.numerics.schemes import Method
from quantize_cli.planning.options import Options
from quantize_cli.planning.patterns import Pattern
from quantize_cli.planning.policy_file import Table, read_policy_file
from quantize_cli.planning.requests import Request, requests_for
from quantize_cli.planning.settings import (
    DEFAULT,
    FILE,
    FLAG,
    RULE,
    RULE_KEYS,
    TOP_KEYS,
    Setting,
    Settings,
    override,
    read_settings,
)

DEFAULTS = {
    "scheme": "int4",
    "method": "search",
    "runtime": "transformers",
    "strict": False,
    "max-shard-size": 5_000_000_000,
}
_DECIDERS = {DEFAULT: "default", FILE: "policy"}


@dataclass(frozen=True, slots=True, eq=False)
class Rule:
    name: str
    """How a plan credits it: `default`, a flag, `policy`, or `rule 2`."""
    patterns: tuple[Pattern, ...]
    requests: tuple[Request, ...]
    """None keeps its layers dense. Several are the widths to try, narrowest first."""


@dataclass(frozen=True, slots=True)
class Policy:
    rules: tuple[Rule, ...]
    """The first that matches wins."""
    otherwise: Rule
    method: Method
    runtime: str
    tp: int | None
    strict: bool
    min_sqnr: float | None
    max_shard_size: int
    record: Mapping[str, Any]
    """The settings in force, as plain JSON values."""
    warnings: tuple[str, ...]

    @property
    def loaders(self) -> tuple[str, ...]:
        """The runtimes that must be able to load the output."""
        named = () if self.runtime == "qz" else (self.runtime,)
        return (*named, "vllm") if self.tp and self.runtime == "transformers" else named


def load_policy(options: Options) -> Policy:
    """Raises one error with every problem that can be found without the model."""
    problems: list[str] = []
    top, tables = (
        (Table({}, "", {}), []) if options.policy is None else read_policy_file(Path(options.policy))
    )
    from_file = read_settings(top.values, TOP_KEYS, top.place, FILE, problems)
    flags = read_settings(_given(options), TOP_KEYS, _flag, FLAG, problems)
    defaults = {key: Setting(value, "the default", DEFAULT) for key, value in DEFAULTS.items()}
    settings = override(override(defaults, from_file), flags)
    values = {key: settings[key].value for key in TOP_KEYS if key in settings}
    if "tp" in values and values["runtime"] == "qz":
        problems.append(f"{settings['tp'].place} is for vLLM, so it conflicts with runtime qz; drop one")

    chooser = settings.get("min-sqnr") or settings["scheme"]
    otherwise = Rule(_decider(chooser), (), requests_for(settings, values["runtime"], problems))
    ignore = settings.get("ignore")
    rules = [Rule(_decider(ignore), _patterns(ignore, problems), ())] if ignore else []
    records = []
    for number, table in enumerate(tables, start=1):
        own = read_settings(table.values, RULE_KEYS, table.place, RULE, problems)
        if table.values.get("match", []) == []:
            problems.append(f"{table.where}: it names no layers; add a line such as match = '*.down_proj'")
        requests = requests_for(override(settings, own), values["runtime"], problems)
        rules.append(Rule(f"rule {number}", _patterns(own.get("match"), problems), requests))
        records.append(_record(own))
    if problems:
        raise PolicyError(*dict.fromkeys(problems))
    return Policy(
        rules=tuple(rules),
        otherwise=otherwise,
        method=values["method"],
        runtime=values["runtime"],
        tp=values.get("tp"),
        strict=values["strict"],
        min_sqnr=values.get("min-sqnr"),
        max_shard_size=values["max-shard-size"],
        record=_record(settings) | ({"rules": records} if records else {}),
        warnings=_warnings(from_file, flags),
    )


def _given(options: Options) -> dict[str, object]:
    values = asdict(options) | {"policy": None, "ignore": options.ignore or None}
    return {key: value for key, value in values.items() if value is not None}


def _flag(key: str) -> str:
    return "--" + key.replace("_", "-")


def _decider(setting: Setting) -> str:
    return _DECIDERS.get(setting.rank, setting.place)


def _patterns(setting: Setting | None, problems: list[str]) -> tuple[Pattern, ...]:
    if setting is None:
        return ()
    patterns = []
    for text in setting.value:
        try:
            patterns.append(Pattern(text, setting.place))
        except PolicyError as error:
            problems += error.problems
    return tuple(patterns)


def _record(settings: Settings) -> dict[str, Any]:
    """In a fixed order, so that the order of a file's keys changes no output."""
    values = {key.replace("-", "_"): settings[key].value for key in sorted(settings)}
    return {key: list(value) if isinstance(value, tuple) else value for key, value in values.items()}


def _warnings(from_file: Settings, flags: Settings) -> tuple[str, ...]:
    if "ignore" in from_file and "ignore" in flags:
        return ("--ignore replaces the policy's own `ignore` list; to have both, move that list to a rule",)
    return ()

"""Short regexes that pick out some of a model's modules, and go on doing so when a loader renames them.

Each names the shortest tail that tells its modules from the rest, so any prefix may come and go.
"""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Generic, TypeVar

from quantize_cli.compressed.architectures import Renames

INDEX = "\ud800"
"""Stands for a layer's or an expert's number in a template. No name can hold a lone surrogate."""

ANY_PREFIX = r"re:(.*\.)?"
_NUMBER = re.compile(r"\.([0-9]+)(?![^.])")
_MASKED_NUMBER = f".{INDEX}"
_START = "\ud801"
"""Comes before the first part of a name, so that a tail that includes it is the whole name."""

Label = TypeVar("Label", bound=Hashable)
Tail = tuple[str, ...]
Numbers = tuple[str, ...]


def template_of(name: str) -> str:
    """`layers.3.mlp` and `layers.4.mlp` share a template."""
    return _NUMBER.sub(_MASKED_NUMBER, name)


def rename(name: str, renames: Renames) -> str:
    dotted = f".{name}."
    for old, new in renames:
        dotted = dotted.replace(f".{old}.", f".{new}.")
    return dotted[1:-1]


def subtree_pattern(words: Sequence[str]) -> str:
    """Matches every module with one of `words` among the parts of its name."""
    return rf"{ANY_PREFIX}{_either(map(re.escape, words))}(\.|$)"


class Modules(Generic[Label]):
    """A model's modules, each with a label, from which to write the patterns for one label."""

    def __init__(self, names: Mapping[str, Mapping[Label, Sequence[str]]]) -> None:
        """`names` is by template, then by label. Only the numbers are taken from each name."""
        self._names = names
        self._by_last_part: dict[str, list[tuple[Tail, str]]] = defaultdict(list)
        for template in names:
            parts = _parts(template)
            self._by_last_part[parts[-1]].append((parts, template))
        self._labels: dict[Tail, dict[Numbers, set[Label]]] = {}

    def patterns(self, label: Label, templates: Iterable[str], keep_word: str | None = None) -> list[str]:
        """Patterns that match the modules of `templates` that have `label`, and none with another.

        A pattern spells out `keep_word` where the name has it.
        """
        leaves: dict[str, set[str]] = defaultdict(set)
        for template in templates:
            for *parents, leaf in self._shortest(template, label, keep_word):
                anchored = parents[:1] == [re.escape(_START)]
                prefix = "re:" if anchored else ANY_PREFIX
                leaves[prefix + "".join(rf"{part}\." for part in parents[anchored:])].add(leaf)
        return sorted(f"{prefix}{_either(sorted(ends))}$" for prefix, ends in leaves.items())

    def _shortest(self, template: str, label: Label, keep_word: str | None) -> Iterator[list[str]]:
        parts = _parts(template)
        last_start = parts.index(keep_word) if keep_word in parts else len(parts) - 1
        for start in range(last_start, -1, -1):
            tail = parts[start:]
            if tail[0] == INDEX:
                continue
            if all(self._names[other].keys() == {label} for other in self._sharing(tail)):
                return iter([_spell(tail, [r"\d+"] * tail.count(INDEX))])
            if start == 0 or self._tells_apart(tail, template, label):
                break
        labels = self._labels_by_numbers(tail)
        chosen = {numbers for numbers, found in labels.items() if found == {label}}
        return (_spell(tail, choices) for choices in _cover(chosen, set(labels)))

    def _sharing(self, tail: Tail) -> list[str]:
        return [template for parts, template in self._by_last_part[tail[-1]] if parts[-len(tail) :] == tail]

    def _tells_apart(self, tail: Tail, template: str, label: Label) -> bool:
        if INDEX not in tail:
            return False
        labels, count = self._labels_by_numbers(tail), tail.count(INDEX)
        return all(len(labels[_last_numbers(name, count)]) == 1 for name in self._names[template][label])

    def _labels_by_numbers(self, tail: Tail) -> dict[Numbers, set[Label]]:
        if tail not in self._labels:
            labels = self._labels[tail] = defaultdict(set)
            count = tail.count(INDEX)
            for template in self._sharing(tail):
                for label, names in self._names[template].items():
                    for name in names:
                        labels[_last_numbers(name, count)].add(label)
        return self._labels[tail]


def _parts(template: str) -> Tail:
    return (_START, *template.split("."))


def _last_numbers(name: str, count: int) -> Numbers:
    return tuple(_NUMBER.findall(name)[-count:]) if count else ()


def _cover(chosen: set[Numbers], known: set[Numbers]) -> list[list[str]]:
    """For each pattern, the regex for each number, so that of `known` they match just `chosen`."""
    if not chosen or () in chosen:
        return [[]] if chosen else []
    chosen_rest, known_rest = _by_first(chosen), _by_first(known)
    firsts: dict[tuple[str, ...], list[str]] = defaultdict(list)
    for first in sorted(chosen_rest, key=lambda number: (len(number), number)):
        for rest in _cover(chosen_rest[first], known_rest[first]):
            firsts[tuple(rest)].append(first)
    return [
        [r"\d+" if len(numbers) == len(known_rest) else _either(numbers), *rest]
        for rest, numbers in firsts.items()
    ]


def _by_first(rows: set[Numbers]) -> dict[str, set[Numbers]]:
    rests: dict[str, set[Numbers]] = defaultdict(set)
    for row in rows:
        rests[row[0]].add(row[1:])
    return rests


def _spell(tail: Tail, numbers: Iterable[str]) -> list[str]:
    remaining = iter(numbers)
    return [next(remaining) if part == INDEX else re.escape(part) for part in tail]


def _either(choices: Iterable[str]) -> str:
    first, *others = choices
    return f"({'|'.join((first, *others))})" if others else first

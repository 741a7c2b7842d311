"""A part's timings and targets, as Markdown."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from benchmarks.measuring import Timing


@dataclass(frozen=True)
class Comparison:
    name: str
    value: float
    unit: str
    at_least: float | None = None
    at_most: float | None = None

    @property
    def cells(self) -> tuple[str, ...]:
        measured = f"{self.value:.{2 if abs(self.value) < 20 else 1}f}{self.unit}"
        if self.at_least is not None:
            target, met = f"at least {self.at_least:.3g}{self.unit}", self.value >= self.at_least
        elif self.at_most is not None:
            target, met = f"at most {self.at_most:.3g}{self.unit}", self.value <= self.at_most
        else:
            return self.name, measured, "", ""
        return self.name, measured, target, "met" if met else "**missed**"


@dataclass(frozen=True)
class Findings:
    timings: dict[str, Timing]
    comparisons: list[Comparison]


def markdown(findings: Findings) -> str:
    timings = (_timing_cells(name, timing) for name, timing in findings.timings.items())
    comparisons = (comparison.cells for comparison in findings.comparisons)
    return (
        table(("Process", "Median", "Range", "Runs", "Peak memory"), timings)
        + "\n"
        + table(("Comparison", "Measured", "Target", "Result"), comparisons)
    )


def _timing_cells(name: str, timing: Timing) -> tuple[str, ...]:
    seconds = [sample.seconds for sample in timing.samples]
    spread = f"{min(seconds):.2f}–{max(seconds):.2f} s"
    return name, f"{timing.seconds:.2f} s", spread, str(len(seconds)), f"{timing.megabytes:,.0f} MB"


def table(titles: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    rule = ("---", *["--:"] * (len(titles) - 1))
    return "".join(f"| {' | '.join(row)} |\n" for row in (titles, rule, *rows))

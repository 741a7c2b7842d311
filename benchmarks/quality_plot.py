"""Draw KL against file size, from the 135M's tables in docs/quality.md."""

import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

PAGE = Path(__file__).parents[1] / "docs" / "quality.md"
SERIES = {
    r"qz .*(--text|--samples|minmax)|Original": None,
    r"qz .*distill": ("qz distill", "#08306b", "*"),
    r"qz .*gptq": ("qz gptq", "#2171b5", "o"),
    r"qz ": ("qz search", "#6baed6", "s"),
    r"llmcompressor AutoRound": ("AutoRound", "#7b3294", "D"),
    r"llmcompressor GPTQ": ("llmcompressor GPTQ", "#a50f15", "^"),
    r"llmcompressor round": ("llmcompressor, round to nearest", "#fb6a4a", "v"),
    r"llama\.cpp .*matrix": ("llama.cpp, with its matrix", "#006d2c", "P"),
    r"llama\.cpp ": ("llama.cpp", "#74c476", "X"),
}
"""The label, colour and marker of the first pattern that a row's name starts with. None leaves it out."""


class Point(NamedTuple):
    name: str
    megabytes: float
    kl: float


def points(page: str) -> Iterator[Point]:
    """The rows of the tables in the model's section."""
    section = re.split(r"^### ", page.split("### SmolLM2-135M-Instruct\n")[1], flags=re.MULTILINE)[0]
    for table in re.findall(r"(?:^\|.*\n)+", section, re.MULTILINE):
        titles, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines())
        for row in (dict(zip(titles, cells, strict=True)) for cells in rows):
            yield Point(row["Method"], float(row["Size"].removesuffix(" MB")), float(row["KL, wiki"]))


def by_series(page: str) -> dict[tuple[str, str, str], list[Point]]:
    found = defaultdict(list)
    for point in points(page):
        if series := SERIES[next(pattern for pattern in SERIES if re.match(pattern, point.name))]:
            found[series].append(point)
    return {series: found[series] for series in SERIES.values() if series in found}


def draw(page: str, target: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    figure = Figure((8.5, 4.6), layout="constrained")
    axes = figure.add_subplot(xlabel="File size, MB", ylabel="KL on wiki", yscale="log")
    for (label, colour, marker), own in by_series(page).items():
        _, sizes, kls = zip(*own, strict=True)
        fill = colour if label.startswith("qz") else "none"  # A tie must not hide a point.
        style = {"marker": marker, "markersize": 8, "color": colour, "markerfacecolor": fill}
        axes.plot(sizes, kls, linestyle="", label=label, gid=label, **style)
    axes.set_title("SmolLM2-135M-Instruct: lower and further left is better")
    axes.set_yticks([0.01, 0.02, 0.05, 0.1, 0.2, 0.5], ["0.01", "0.02", "0.05", "0.1", "0.2", "0.5"])
    axes.grid(alpha=0.3)
    figure.legend(loc="outside right center", frameon=False)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "qz"}):  # Small, and the same in each run.
        figure.savefig(target, metadata={"Date": None})


if __name__ == "__main__":
    draw(PAGE.read_text(encoding="utf-8"), PAGE.with_suffix(".svg"))

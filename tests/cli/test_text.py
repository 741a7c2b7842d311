import itertools
import re
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from quantize_cli.cli.text import size
from quantize_cli.cli.views.repeats import fold
from quantize_cli.wording import escaped
from tests.support.checkpoints import write_tensors
from tests.support.cli import run_json, run_qz

AWKWARD = "[bold red]x[/]\x1b[2J\x9b\r\nPASSED\u202e\u2028:smile:层"
SPELLED_OUT = r"[bold red]x[/]\x1b[2J\x9b\r\nPASSED\u202e\u2028:smile:层"


def assert_only_text(finished):
    text = finished.stdout + finished.stderr
    assert SPELLED_OUT in text
    assert text.replace("\n", "").isprintable()


def test_tensor_names_and_paths_stay_text_in_every_command():
    name = f"{AWKWARD}.{'long' * 100}.weight"
    write_tensors(AWKWARD, {name: np.random.default_rng(0).normal(size=(8, 128)).astype(np.float32)})
    for arguments in (
        ["inspect", AWKWARD],
        ["quantize", AWKWARD, "--dry-run"],
        ["quantize", AWKWARD],
        ["validate", "out", "--source", AWKWARD],
        ["validate", "out", "--source", AWKWARD, "--min-sqnr", "90"],
    ):
        finished = run_qz(*arguments)
        assert_only_text(finished)
        assert escaped(name) in finished.stdout
    assert_only_text(run_qz("dequantize", "out", "-o", f"dense {AWKWARD}"))
    assert run_qz("inspect", AWKWARD, "--json").stdout.isascii()
    assert run_json("inspect", AWKWARD)["result"]["tensors"][0]["name"] == name


def test_patterns_and_paths_stay_text_in_errors(model):
    assert_only_text(run_qz("quantize", model, "--ignore", AWKWARD))
    assert_only_text(run_qz("inspect", AWKWARD))


@given(st.text(st.characters()))
def test_escaped_text_is_always_printable(text):
    assert escaped(text).isprintable()


@pytest.mark.parametrize(
    ("count", "text"),
    [
        (0, "0 B"),
        (999, "999 B"),
        (1000, "1.00 kB"),
        (56_623_104, "56.6 MB"),
        (269_060_552, "269 MB"),
        (999_600_000, "1.00 GB"),
        (1_300_000_000_000, "1.30 TB"),
    ],
)
def test_sizes_have_three_figures(count, text):
    assert size(count) == text


def folded(names, traits=lambda tensor: None):
    return fold([SimpleNamespace(name=name) for name in names], traits)


def expanded(name):
    def numbers(spans):
        bounds = (span.split("-") for span in spans.split(","))
        return [str(number) for ends in bounds for number in range(int(ends[0]), int(ends[-1]) + 1)]

    pieces = re.split(r"\{(.*?)\}", name)
    choices = [numbers(piece) if position % 2 else [piece] for position, piece in enumerate(pieces)]
    return ["".join(choice) for choice in itertools.product(*choices)]


def test_a_grid_of_layers_and_experts_folds_to_one_row():
    (row,) = folded(f"layers.{layer}.experts.{expert}.w1" for layer in range(3, 61) for expert in range(256))
    assert (row.name, row.count) == ("layers.{3-60}.experts.{0-255}.w1", 58 * 256)


@given(st.sets(st.lists(st.sampled_from(["0", "1", "2", "10", "01", "w1"]), max_size=3).map(".".join)))
def test_folded_names_expand_to_exactly_the_tensors_that_are_alike(names):
    rows = folded(names, traits=lambda tensor: "10" in tensor.name)
    assert sorted(name for row in rows for name in expanded(row.name)) == sorted(names)
    for row in rows:
        assert ["10" in name for name in expanded(row.name)] == ["10" in row.example.name] * row.count

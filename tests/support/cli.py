"""Run `qz` inside the test's own process."""

import io
import json
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from typing import NamedTuple

from quantize_cli.cli.running import run

SCHEMAS = Path(__file__).parents[2] / "docs" / "schema"


class Finished(NamedTuple):
    status: int
    stdout: str
    stderr: str


def run_qz(*arguments) -> Finished:
    stdout, stderr = (io.TextIOWrapper(io.BytesIO(), encoding="utf-8") for _ in range(2))
    with redirect_stdout(stdout), redirect_stderr(stderr):
        status = run([str(argument) for argument in arguments])
    return Finished(status, stdout.buffer.getvalue().decode(), stderr.buffer.getvalue().decode())


def run_json(*arguments):
    """The document that `--json` prints, once it has been held against the published schema."""
    finished = run_qz(*arguments, "--json")
    document = checked_document(finished.stdout)
    assert document["exit_status"] == finished.status
    return document


def checked_document(text):
    import jsonschema

    document = json.loads(text, parse_constant=_refuse_constant)
    schema = json.loads((SCHEMAS / f"{document['command'] or 'quantize'}.json").read_text())
    jsonschema.Draft202012Validator(schema).validate(document)
    assert (document["result"] is None) != (document["failure"] is None)
    return document


def _refuse_constant(name):
    raise AssertionError(f"{name} is not JSON")

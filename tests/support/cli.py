"""Run `qz` inside the test's own process."""

import io
from contextlib import redirect_stderr, redirect_stdout
from typing import NamedTuple

from quantize_cli.cli.running import run


class Finished(NamedTuple):
    status: int
    stdout: str
    stderr: str


def run_qz(*arguments) -> Finished:
    stdout, stderr = (io.TextIOWrapper(io.BytesIO(), encoding="utf-8") for _ in range(2))
    with redirect_stdout(stdout), redirect_stderr(stderr):
        status = run([str(argument) for argument in arguments])
    return Finished(status, stdout.buffer.getvalue().decode(), stderr.buffer.getvalue().decode())

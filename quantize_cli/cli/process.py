"""What only a whole process may do: set up the interpreter, own the standard streams, and exit."""

import atexit
import gc
import io
import os
import sys
from contextlib import suppress
from typing import NoReturn, TextIO

from quantize_cli.cli import signals
from quantize_cli.cli.running import run


def main() -> NoReturn:
    # Importing numpy would start a spinning OpenBLAS thread on each core, and qz multiplies no matrices.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # With huge pages, torch spends far less of calibration in page faults.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    # Imports and plans make many objects and almost no garbage. At the default of 700 the collector
    # walks them hundreds of times. Under this one, most runs end before it starts.
    gc.set_threshold(1_000_000)
    sys.stdout = _own_stream(1, sys.stdout)
    sys.stderr = _own_stream(2, sys.stderr)
    signals.install()
    status = _run_with_room(sys.argv[1:])
    # Every file is closed by now. Leaving directly spares the teardown of numba's modules, and the
    # wait for a library's threads after a signal.
    atexit._run_exitfuncs()
    with suppress(OSError):
        sys.stderr.flush()
    os._exit(status)


def _run_with_room(arguments: list[str]) -> int:
    return run(arguments)


# CPython maps its frames in chunks of 16 kB, and unmaps each when it empties. A loop whose calls cross the
# edge of one pays two system calls for each. After a frame this large, the chunk has room for all others.
_run_with_room.__code__ = _run_with_room.__code__.replace(co_stacksize=1 << 15)


def _own_stream(descriptor: int, inherited: TextIO | None) -> TextIO:
    """A stream that can spell any character, and that is buffered: an unbuffered one hides short writes."""
    if inherited is None:
        # Left closed, the number would go to the next file opened, and a library's message into a shard.
        os.dup2(os.open(os.devnull, os.O_RDONLY), descriptor)
    return io.TextIOWrapper(
        io.BufferedWriter(io.FileIO(descriptor, "w", closefd=False)),
        encoding=inherited.encoding if inherited else "utf-8",
        errors="backslashreplace",
        line_buffering=descriptor == 2,
    )

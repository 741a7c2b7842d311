"""Run `qz` on a pseudo-terminal."""

import os
import pty
import re
import subprocess
import sys
from contextlib import suppress

COLOUR = re.compile(r"\x1b\[[0-9;]*m")


def on_a_terminal(*arguments, pipe_stdout=False, **environment):
    """What reached the terminal, and what reached the pipe."""
    screen, terminal = pty.openpty()
    with subprocess.Popen(
        [sys.executable, "-m", "quantize_cli", *arguments],
        stdout=subprocess.PIPE if pipe_stdout else terminal,
        stderr=terminal,
        env=os.environ | {"TERM": "xterm", "COLUMNS": "80", "NO_COLOR": ""} | environment,
    ) as process:
        os.close(terminal)
        shown = b""
        with suppress(OSError):
            while piece := os.read(screen, 1 << 16):
                shown += piece
        os.close(screen)
        piped, _ = process.communicate()
    assert process.returncode == 0, shown
    return shown.decode(), piped

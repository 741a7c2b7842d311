"""The `qz` command: a thin layer over the jobs, which it imports only once it has one to run."""

from quantize_cli.cli.process import main

__all__ = ["main"]

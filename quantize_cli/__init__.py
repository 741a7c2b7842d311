"""Quantize arrays and safetensors checkpoints. Only the names in `__all__` are public."""

import importlib
from typing import TYPE_CHECKING

from quantize_cli.version import __version__ as __version__

if TYPE_CHECKING:
    from quantize_cli.api import *  # noqa: F403
else:
    # The names load on first use, so that `qz --help` does not wait for numpy.

    def __getattr__(name: str) -> object:
        api = importlib.import_module("quantize_cli.api")
        if name != "__all__" and name not in api.__all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(api, name)

    def __dir__() -> list[str]:
        return [*__getattr__("__all__"), "__version__"]

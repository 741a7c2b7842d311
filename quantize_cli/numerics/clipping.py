"""The scales that each method tries, as ratios to the smallest scale that clips nothing."""

from quantize_cli.errors import InvalidSchemeError
from quantize_cli.numerics.elements import E8M0
from quantize_cli.numerics.schemes import METHODS, Scheme


def check_method(method: str) -> None:
    if method not in METHODS:
        raise InvalidSchemeError(f"unknown method {method!r}; use {' or '.join(METHODS)}")


def clipping_ratios(scheme: Scheme, method: str, block_size: int) -> tuple[float, ...]:
    """The first is always 1, so `search` never does worse than `minmax`."""
    if method == "minmax":
        return (1.0,)
    if scheme.scale == E8M0:
        return (1.0, 0.5)
    return (1.0, 0.94, 0.88, 0.82)

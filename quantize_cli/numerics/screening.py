"""Find and name the value that makes a weight impossible to quantize."""

from collections.abc import Iterable

import numpy as np

from quantize_cli.errors import InvalidValueError
from quantize_cli.numerics.blocks import Shape
from quantize_cli.numerics.elements import F32, Element
from quantize_cli.numerics.schemes import Scheme
from quantize_cli.numerics.tiling import TILE_VALUES, Matrix, Read


def largest_value(scheme: Scheme) -> float:
    """The largest magnitude to quantize: past it, a scale would saturate or a value overflow F32."""
    return min(scheme.reach, F32.largest / 4)


def refuse_unusable(
    name: str,
    shape: Shape,
    scheme: Scheme,
    matrices: Iterable[Matrix],
    read: Read,
    source: Element,
    limit: float,
) -> None:
    """Raise for the first value of `matrices` that is not finite or is past `limit`, if any."""
    for tile in (tile for matrix in matrices for tile in matrix.slices(matrix.rows_in(TILE_VALUES))):
        values = read(tile.start, tile.stop).view(source.dtype).astype(np.float64)
        if (unusable := ~(np.abs(values) <= limit)).any():
            break
    else:
        return
    first = int(unusable.argmax())
    value, position = values[first], _position(tile.start + first, shape, scheme.block.row_axis(shape))
    if not np.isfinite(value):
        found = "NaN" if np.isnan(value) else f"{value:+}".replace("inf", "Inf")
        raise InvalidValueError(
            f"{name} holds {found} at {position}; only finite values can be quantized; repair it"
        )
    # A subclass has its scale type as part of its definition.
    has_choice = type(scheme) is Scheme
    remedy = "use wider scales" if has_choice and limit < 2**40 else "check it for damage"
    codes = scheme.element if has_choice else scheme
    raise InvalidValueError(
        f"{name} holds {value:g} at {position}, past the limit of {limit:g} for {codes} "
        f"with {scheme.scale} scales; {remedy}, or keep it"
    )


def _position(place_in_view: int, shape: Shape, axis: int) -> list[int]:
    order = [axis, *(other for other in range(len(shape)) if other != axis)][: len(shape)]
    found = dict(zip(order, np.unravel_index(place_in_view, [shape[each] for each in order]), strict=True))
    return [int(found[each]) for each in range(len(shape))]

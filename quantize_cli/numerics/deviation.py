"""How far rebuilt values lie from the originals, as sums that add up across tiles and tensors."""

import math
from collections.abc import Iterable

import msgspec


class Deviation(msgspec.Struct, frozen=True, gc=False):
    count: int = 0
    squared_signal: float = 0.0
    squared_error: float = 0.0
    absolute_error: float = 0.0
    max_abs_error: float = 0.0
    peak: float = 0.0
    """The largest magnitude among the originals."""

    @staticmethod
    def total(parts: Iterable["Deviation"]) -> "Deviation":
        count, signal, squared, absolute, worst, peak = 0, 0.0, 0.0, 0.0, 0.0, 0.0
        for part in parts:
            count += part.count
            signal += part.squared_signal
            squared += part.squared_error
            absolute += part.absolute_error
            worst = max(worst, part.max_abs_error)
            peak = max(peak, part.peak)
        return Deviation(count, signal, squared, absolute, worst, peak)

    @property
    def is_finite(self) -> bool:
        """False if either side held a NaN or an infinity. Only the sums keep those; maxima may not."""
        return math.isfinite(self.squared_signal + self.squared_error)

    def is_within(self, limit: float) -> bool:
        """False if an original may be NaN or past `limit`."""
        return self.peak <= limit and math.isfinite(self.squared_signal)

    @property
    def mean_abs_error(self) -> float:
        return self.absolute_error / max(self.count, 1)

    @property
    def relative_error(self) -> float:
        """The norm of the error over the norm of the originals."""
        if self.squared_error == 0:
            return 0.0
        return math.sqrt(self.squared_error / self.squared_signal) if self.squared_signal else math.inf

    @property
    def sqnr_db(self) -> float:
        """Infinite when the values are rebuilt exactly."""
        return -20 * math.log10(self.relative_error) if self.relative_error else math.inf

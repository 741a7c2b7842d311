"""Quantize one band of a weight, or move its codes across, from the source's bytes to the output's."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import xxhash

from quantize_cli.checkpoint.ranges import OpenFiles
from quantize_cli.checkpoint.tensors import TensorInfo
from quantize_cli.engine.bands import BandStep, Route
from quantize_cli.engine.checksums import WriteResult, shared
from quantize_cli.errors import CheckpointError, InvalidValueError
from quantize_cli.numerics.decoder import Decoder
from quantize_cli.numerics.encoder import Survey, find_peak
from quantize_cli.numerics.error_stats import ErrorStats
from quantize_cli.numerics.moving import has_negative_scales
from quantize_cli.numerics.schemes import Method
from quantize_cli.numerics.screening import refuse_unusable
from quantize_cli.numerics.tiling import See
from quantize_cli.weights.encoding import DENSE_ELEMENTS, Encoded, Encoding
from quantize_cli.weights.moving import forbids_negative_scales, scheme_fits
from quantize_cli.weights.readers import open_reader
from quantize_cli.weights.reading import Reading
from quantize_cli.weights.weight import Weight


class FindPeak(BandStep, frozen=True):
    @property
    def tensors(self) -> Sequence[TensorInfo]:
        return list(self.weight.tensors)

    def run(self, files: OpenFiles) -> float:
        band = self.route.band
        reader = self.open_source(files, band)
        return max(find_peak(matrix, reader.read, reader.element) for matrix in band.matrices)


class EncodeBand(BandStep, frozen=True):
    method: Method
    global_scale: float
    targets: tuple[TensorInfo, ...]
    """The stored tensors, in order. With none, only the errors are measured."""
    survey: Survey = ()

    @property
    def tensors(self) -> Sequence[TensorInfo]:
        return (*self.weight.tensors, *self.targets)

    def run(self, files: OpenFiles) -> WriteResult:
        weight, route, source = self.weight, self.route, xxhash.xxh3_64()
        see: Any = source.update if self.targets and not weight.is_computed else lambda _: None
        if (codes := self._movable_codes(files)) is not None:
            runs = self._moved(route, codes, see)
        else:
            band, codec = route.band._replace(survey=self.survey), self.encoding.codec
            runs = codec.encode(band, self.open_source(files, band), see, self.method, self.global_scale)
        return self.write(files, route, runs, source.digest)

    def _movable_codes(self, files: OpenFiles) -> Decoder | None:
        weight, stored = self.weight, self.weight.encoding
        if stored is None or not scheme_fits(weight, self.encoding):
            return None
        reading = Reading(files, "source", ahead=self.stop - self.start)
        source = stored.codec.open_codes(weight.name, weight.shape, stored, weight.parts, reading)
        if source is None or source.global_scale != self.global_scale:
            return None
        is_forbidden = forbids_negative_scales(self.encoding)
        return (
            None
            if is_forbidden and has_negative_scales(source, weight.shape, self.start, self.stop)
            else source
        )

    def _moved(self, route: Route, source: Decoder, see: See) -> Iterator[Encoded]:
        try:
            yield from self.encoding.codec.move(route.band, source, see)
        except InvalidValueError as error:
            raise CheckpointError(f"{self.weight.name} is damaged: {error}") from None

    def write(
        self, files: OpenFiles, route: Route, runs: Iterable[Encoded], source_digest: Callable[[], bytes]
    ) -> WriteResult:
        """Screens, hashes and stores the band's bytes. The source's digest is whole once the runs end."""
        targets, offsets = self.targets, route.offsets
        digests, sizes = [xxhash.xxh3_64() for _ in targets], [0] * len(targets)
        for parts, stats in runs:
            if not stats.is_within(route.limit):
                refuse_values(self.weight, route, files)
            for index, data in enumerate(parts if targets else ()):
                if data:
                    digests[index].update(data)
                    files.write(targets[index], offsets[index] + sizes[index], data)
                    sizes[index] += len(data)
        joined = b"".join([source_digest(), *[digest.digest() for digest in digests]])
        source_size = (self.stop - self.start) * self.weight.element.bits // 8
        return WriteResult(shared((source_size, *sizes)), joined, stats)


def refuse_values(weight: Weight, route: Route, files: OpenFiles) -> None:
    """Read a band again, to name the value that took its sums past the limit."""
    band, scheme = route.band, route.band.encoding.scheme
    reader = open_reader(weight, Reading(files, "screened"), band.axis)
    refuse_unusable(
        weight.name, weight.shape, scheme, band.matrices, reader.read, reader.element, route.limit
    )


def refuse_overflow(weight: Weight, encoding: Encoding, stats: ErrorStats) -> None:
    if stats.peak + stats.max_abs_error > DENSE_ELEMENTS[encoding.dtype].largest:
        raise InvalidValueError(
            f"{weight.name} holds values up to {stats.peak:g}, which could overflow {encoding.dtype} "
            "once they are rounded and rebuilt; keep it with --ignore"
        )

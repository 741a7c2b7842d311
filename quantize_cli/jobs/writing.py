"""Turn decisions into steps, run them, and gather what each weight gave."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from quantize_cli.checkpoint.tensors import TensorInfo
from quantize_cli.compressed.encodings import DENSE_ELEMENTS, Encoding, Format, stored_suffixes
from quantize_cli.compressed.weights import Weight
from quantize_cli.errors import InvalidValueError
from quantize_cli.jobs.batches import Step, run_steps
from quantize_cli.jobs.checksums import PIECE_BYTES, Checksum, Receipt, joined_digest, spans
from quantize_cli.jobs.copying import CopyPiece
from quantize_cli.jobs.encoding import EncodeBand, EncodedBand, FindPeak, Piece, band_spans
from quantize_cli.jobs.runners import Runner
from quantize_cli.numerics.deviation import Deviation
from quantize_cli.numerics.encoder import global_scale_for
from quantize_cli.numerics.schemes import Method, Scheme

Task = tuple[Weight, Encoding | None]
"""A weight and how to store it, where None is dense."""


def write_weights(
    runner: Runner,
    stage: str,
    tasks: Sequence[Task],
    places: Mapping[str, TensorInfo],
    method: Method = "minmax",
    shared_global_scales: Iterable[Sequence[str]] = (),
) -> list[Receipt]:
    """Fill the tensors at `places`."""
    global_scales = _global_scales(runner, tasks, shared_global_scales)

    def steps(weight: Weight, encoding: Encoding | None) -> Sequence[Step[Any]]:
        if encoding is None:
            target = places[weight.name]
            return [CopyPiece(weight, target, *span) for span in spans(target.size, PIECE_BYTES)]
        suffixes = stored_suffixes(weight.shape, encoding)
        targets = {part: places[weight.name + spec.name] for part, spec in suffixes.items()}
        global_scale = global_scales.get(weight.name, 1.0)
        return [
            EncodeBand(weight, encoding, *span, method, global_scale, targets)
            for span in band_spans(weight, encoding)
        ]

    results = run_steps(runner, stage, (steps(*task) for task in tasks))
    return [
        _copy_receipt(weight, pieces) if encoding is None else _encoding_receipt(weight, encoding, pieces)
        for (weight, encoding), pieces in zip(tasks, results, strict=True)
    ]


def measure_sqnr(runner: Runner, trials: Sequence[tuple[Weight, Scheme]], method: Method) -> list[float]:
    """The SQNR, in dB, that each weight would have under the scheme beside it."""
    tasks = [(weight, Encoding(scheme, Format.QZ, weight.dtype)) for weight, scheme in trials]
    global_scales = _global_scales(runner, tasks, ())
    groups = (
        [
            EncodeBand(weight, encoding, *span, method, global_scales.get(weight.name, 1.0), None)
            for span in band_spans(weight, encoding)
        ]
        for weight, encoding in tasks
    )
    results = run_steps(runner, "measure", groups)
    return [Deviation.total(band.deviation for band in bands).sqnr_db for bands in results]


def _global_scales(
    runner: Runner, tasks: Sequence[Task], shared: Iterable[Sequence[str]]
) -> dict[str, float]:
    """A pass of its own, since the weights that share a global scale may lie in different shards."""
    wanted = [
        (weight, encoding) for weight, encoding in tasks if encoding and encoding.scheme.has_global_scale
    ]
    if not wanted:
        return {}
    groups = ([FindPeak(*task, *span) for span in band_spans(*task)] for task in wanted)
    results = run_steps(runner, "find peaks", groups)
    peaks = {weight.name: max(found) for (weight, _), found in zip(wanted, results, strict=True)}
    for names in shared:
        peaks |= dict.fromkeys(names, max(peaks[name] for name in names))
    return {weight.name: global_scale_for(peaks[weight.name], encoding.scheme) for weight, encoding in wanted}


def _copy_receipt(weight: Weight, digests: Sequence[bytes]) -> Receipt:
    checksum = Checksum(PIECE_BYTES, joined_digest(digests))
    return Receipt(checksum, {weight.name: checksum}, None)


def _encoding_receipt(weight: Weight, encoding: Encoding, bands: Sequence[EncodedBand]) -> Receipt:
    deviation = Deviation.total(band.deviation for band in bands)
    if deviation.peak + deviation.max_abs_error > DENSE_ELEMENTS[encoding.dtype].largest:
        raise InvalidValueError(
            f"{weight.name} holds values up to {deviation.peak:g}, which could overflow {encoding.dtype} "
            "once they are rounded and rebuilt; keep it with --ignore"
        )
    checksums = {
        weight.name + spec.name: _checksum([band.written[part] for band in bands if part in band.written])
        for part, spec in stored_suffixes(weight.shape, encoding).items()
    }
    return Receipt(_checksum([band.source for band in bands]), checksums, deviation)


def _checksum(pieces: Sequence[Piece]) -> Checksum:
    return Checksum(pieces[0].size, joined_digest([piece.digest for piece in pieces]))

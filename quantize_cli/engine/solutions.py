"""Store weights whose codes and scales a calibrated method has already found."""

from collections.abc import Callable, Sequence

from quantize_cli.checkpoint.ranges import OpenFiles
from quantize_cli.checkpoint.tensors import TensorInfo
from quantize_cli.engine.bands import band_spans
from quantize_cli.engine.checksums import DIGEST_BYTES, WriteResult
from quantize_cli.engine.compare import Comparison, Pair, compare_weights
from quantize_cli.engine.encode import EncodeBand
from quantize_cli.engine.runners import Runner
from quantize_cli.engine.write import join_bands
from quantize_cli.errors import InvalidValueError
from quantize_cli.numerics.error_stats import ErrorStats
from quantize_cli.numerics.schemes import Scheme
from quantize_cli.weights.encoding import Encoded, Encoding, Solution, stored_tensors
from quantize_cli.weights.weight import Weight


def write_solutions(
    runner: Runner,
    tasks: Sequence[tuple[Weight, Encoding]],
    solution_of: Callable[[Weight, Scheme], Solution],
    places: dict[str, TensorInfo],
) -> list[WriteResult]:
    """Writes each solution whole, and then measures the errors of the bytes that were written."""
    steps, pairs, results = [], [], []
    with OpenFiles() as files:
        for weight, encoding in tasks:
            specs = stored_tensors(weight.name, weight.shape, encoding)
            parts = {part: places.pop(spec.name) for part, spec in specs.items()}
            step = EncodeBand(weight, encoding, 0, weight.count, "search", 1.0, tuple(parts.values()))
            steps.append(step)
            stored = encoding.codec.store(step.route.band, solution_of(weight, encoding.scheme))
            runs = [Encoded(stored, ErrorStats())]
            results.append(step.write(files, step.route, runs, lambda: bytes(DIGEST_BYTES)))
            pairs.append(Pair(weight, Weight(weight.name, encoding.dtype, weight.shape, encoding, parts)))
    return list(map(_measured, steps, results, compare_weights(runner, pairs)))


def _measured(step: EncodeBand, result: WriteResult, comparison: Comparison) -> WriteResult:
    """`result` with the source's checksum and the errors, which only the comparison has seen."""
    weight, encoding, stats = step.weight, step.encoding, comparison.stats
    if not stats.is_finite or not stats.is_within(step.route.limit):
        raise InvalidValueError(
            f"{weight.name} holds values up to {stats.peak:g}, which {encoding.scheme} cannot reach; "
            "keep it with --ignore"
        )
    whole = join_bands(weight, encoding, [WriteResult(result.piece_bytes, result.digests, stats)])
    source_piece_bytes = band_spans(weight, encoding)[0][1] * weight.element.bits // 8
    digests = bytes.fromhex(comparison.source_digest) + whole.digests[DIGEST_BYTES:]
    return WriteResult((source_piece_bytes, *whole.piece_bytes[1:]), digests, stats)

"""Checksums that threads and machines can compute in pieces."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import xxhash

from quantize_cli.checkpoint.ranges import OpenFiles
from quantize_cli.checkpoint.tensors import TensorInfo
from quantize_cli.jobs.batches import run_steps
from quantize_cli.jobs.readers import read_bytes
from quantize_cli.jobs.runners import Runner
from quantize_cli.numerics.deviation import Deviation

CHUNK_BYTES = 1 << 19
PIECE_BYTES = 1 << 23
"""For tensors that are copied. A quantized tensor's pieces are its bands."""


@dataclass(frozen=True, slots=True)
class Checksum:
    """XXH3-64 over the big-endian XXH3-64 digests of consecutive pieces, of which the last may be short."""

    piece_bytes: int
    digest: str


@dataclass(frozen=True, slots=True)
class Receipt:
    """What writing one weight gave."""

    source_checksum: Checksum
    """Over the values as they were read: along the scheme's axis, and decoded if the source is quantized."""
    checksums: Mapping[str, Checksum]
    deviation: Deviation | None


def joined_digest(piece_digests: Iterable[bytes]) -> str:
    return xxhash.xxh3_64_hexdigest(b"".join(piece_digests))


def spans(total: int, length: int, start: int = 0) -> list[tuple[int, int]]:
    """Cut the range from `start` up to `total` into runs of `length`."""
    return [(first, min(first + length, total)) for first in range(start, total, length)]


@dataclass(slots=True)
class _HashPiece:
    tensor: TensorInfo
    start: int
    stop: int

    @property
    def size(self) -> int:
        return self.stop - self.start

    @property
    def shard(self) -> Path:
        return self.tensor.file

    @property
    def tensors(self) -> Iterable[TensorInfo]:
        return (self.tensor,)

    def run(self, files: OpenFiles) -> bytes:
        digest = xxhash.xxh3_64()
        for span in spans(self.stop, CHUNK_BYTES, self.start):
            digest.update(read_bytes(files, self.tensor, "source", *span).data)
        return digest.digest()


def checksum_tensors(runner: Runner, wanted: Sequence[tuple[TensorInfo, int]]) -> list[str]:
    """Each tensor's digest, with pieces of the size beside it."""
    groups = ([_HashPiece(tensor, *span) for span in spans(tensor.size, piece)] for tensor, piece in wanted)
    return [joined_digest(digests) for digests in run_steps(runner, "checksums", groups)]

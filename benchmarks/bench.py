"""The settings of one benchmark run, and the steps that its parts share."""

import shutil
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from benchmarks.inputs import generated
from benchmarks.measuring import Contender, Timing, interleave, measure

QZ = (sys.executable, "-m", "quantize_cli")
INT4 = "--scheme int4 --group 128"


@dataclass(frozen=True)
class Bench:
    cache: Path
    """Keeps the inputs between runs."""
    scratch: Path
    """On tmpfs. It takes every output."""
    small: bool
    runs: int
    peer_runs: int
    threads: int
    llama_quantize: str | None

    def source(self, name: str) -> Path:
        return generated(name, self.cache, small=self.small)

    def qz(self, command: str, path: Path, flags: str = "") -> Contender:
        return Contender([*QZ, command, path, *flags.split(), "--threads", self.threads])

    def race(self, contenders: Mapping[str, Contender]) -> dict[str, Timing]:
        """qz gets one run that does not count, to compile its kernels. That cost is a part of its own."""
        for contender in contenders.values():
            if tuple(contender.command[: len(QZ)]) == QZ:
                measure(contender, self.scratch / "run")
        return interleave(contenders, self.runs, self.scratch / "run")

    @contextmanager
    def output_of(self, contender: Contender) -> Iterator[Path]:
        measure(contender, self.scratch / "kept")
        yield self.scratch / "kept" / "out"
        shutil.rmtree(self.scratch / "kept")


def weight_bytes(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.glob("*.safetensors"))

"""The least that a quantizer must do: `python floor.py SOURCE OUTPUT BYTES THREADS`.

It reads every weight file of SOURCE and writes BYTES bytes, in cache-sized pieces, and computes nothing.
"""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

PIECE_BYTES = 1 << 19


def move_bytes(source: Path, output: Path, output_bytes: int, threads: int) -> None:
    sizes = {file: file.stat().st_size for file in sorted(source.glob("*.safetensors"))}
    descriptors = {file: os.open(file, os.O_RDONLY) for file in sizes}
    pieces = [(descriptors[file], start) for file in sizes for start in range(0, sizes[file], PIECE_BYTES)]

    def work(thread: int) -> None:
        buffer = memoryview(bytearray(PIECE_BYTES))
        # A file for each thread, so that no thread waits for another's lock.
        with (output / f"{thread}.bin").open("wb", buffering=0) as target:
            for number in range(len(pieces) * thread // threads, len(pieces) * (thread + 1) // threads):
                descriptor, start = pieces[number]
                os.preadv(descriptor, [buffer], start)
                left = output_bytes * (number + 1) // len(pieces) - output_bytes * number // len(pieces)
                while left:
                    left -= target.write(buffer[:left])

    output.mkdir()
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(work, range(threads)))


if __name__ == "__main__":
    move_bytes(Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3]), int(sys.argv[4]))

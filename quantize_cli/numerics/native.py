"""Load the compiled kernels.

numba's own cache needs numba imported and started, which costs more than half a second and 90 MB in
every run. So the machine code is cached here, and a run that finds it loads only LLVM's linker. A wheel
brings the code of the common schemes with it.
"""

import contextlib
import ctypes
import os
import sys
import tempfile
import threading
from collections.abc import Callable
from ctypes import c_int64
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import xxhash

from quantize_cli.numerics.cpus import Cpu, this_cpu
from quantize_cli.numerics.records import (
    Attention,
    BlockGrid,
    BlockRoom,
    Blocks,
    BlockSearch,
    BytePointer,
    CodePointer,
    CodeStream,
    ColumnRun,
    DenseTile,
    FloatPointer,
    Levels,
    LowRank,
    QuantizedTile,
    Search,
    Strip,
    Totals,
    Variant,
)

PARAMETERS: dict[str, tuple[Any, ...]] = {
    "encoding.encode": (DenseTile, QuantizedTile, Strip, Search, c_int64, c_int64, Totals, c_int64),
    "decoding.decode": (QuantizedTile, DenseTile, Strip, FloatPointer),
    "decoding.multiply": (QuantizedTile, FloatPointer, c_int64, Strip, FloatPointer),
    "block_encoding.encode": (
        DenseTile,
        BytePointer,
        BlockGrid,
        BlockSearch,
        BlockRoom,
        Totals,
        c_int64,
        c_int64,
    ),
    "block_decoding.decode": (BytePointer, DenseTile, BlockGrid, BlockRoom, c_int64, FloatPointer),
    "sums.compare": (
        DenseTile,
        DenseTile,
        c_int64,
        c_int64,
        Blocks,
        FloatPointer,
        FloatPointer,
        Totals,
        c_int64,
    ),
    "dense.convert": (DenseTile, DenseTile, c_int64, FloatPointer),
    "dense.add_low_rank": (DenseTile, DenseTile, LowRank, FloatPointer, FloatPointer),
    "dense.rescale": (FloatPointer, DenseTile, c_int64, c_int64, FloatPointer, c_int64, FloatPointer),
    "feedback.round_run": (ColumnRun, Levels, FloatPointer),
    "attention.attend": (Attention,),
    "bitstream.pack": (CodePointer, CodeStream),
    "bitstream.unpack": (CodeStream, CodePointer),
    "transposing.narrow": (CodePointer, c_int64, CodePointer, c_int64, c_int64, c_int64),
    "transposing.wide": (FloatPointer, c_int64, FloatPointer, c_int64, c_int64, c_int64),
}
PLAIN = Variant()
DIGEST_BYTES = 8
SOURCES = ("native.py", "cpus.py", "records.py", "kernels/*.py")
"""What the machine code is made from. Code from other versions of these files is never run."""
PRECOMPILED = Path(__file__).with_name("precompiled")

_loaded: dict[tuple[str, Variant], Callable[..., None]] = {}
_loading = threading.Lock()


def kernel(name: str, variant: Variant = PLAIN) -> Callable[..., None]:
    """The kernel `module.function`. It checks no bounds, and runs without the interpreter lock."""
    if (name, variant) not in _loaded:
        with _loading:
            if (name, variant) not in _loaded:
                _loaded[name, variant] = _load(name, variant)
    return _loaded[name, variant]


def is_loading() -> bool:
    return _loading.locked()


def save_precompiled(folder: Path) -> None:
    """Write each kernel that this process has loaded, for every level of its architecture."""
    from quantize_cli.numerics.kernels.compiler import compile_kernel

    for name, variant in _loaded:
        for level in this_cpu().levels:
            code = compile_kernel(name, PARAMETERS[name], variant, level.machine())
            _write_code(folder / _precompiled_name(f"{name}.{variant}", level), code)


def _load(name: str, variant: Variant) -> Callable[..., None]:
    import llvmlite.binding as llvm

    symbol, level, linker = f"{name}.{variant}", this_cpu().level, _linker()
    code = _read_code(PRECOMPILED / _precompiled_name(symbol, level)) if level else None
    linker.add_object_file(llvm.ObjectFileRef.from_data(code or _compiled_here(name, variant)))
    linker.finalize_object()
    parameters = [
        ctypes.POINTER(each) if issubclass(each, ctypes.Structure) else each for each in PARAMETERS[name]
    ]
    return ctypes.CFUNCTYPE(None, *parameters)(linker.get_function_address(symbol))


def _compiled_here(name: str, variant: Variant) -> bytes:
    import llvmlite

    identity = _identity(*this_cpu(), llvmlite.__version__, _numba_version_file().read_bytes())
    path = _cache_folder() / f"{name}.{variant}-{identity}.o"
    code = _read_code(path)
    if code is None:
        from quantize_cli.numerics.kernels.compiler import compile_kernel

        code = compile_kernel(name, PARAMETERS[name], variant, this_cpu().machine())
        with contextlib.suppress(OSError):  # Without a writable cache, every run compiles.
            _write_code(path, code)
    return code


@cache
def _linker() -> Any:
    import llvmlite.binding as llvm

    machine = this_cpu().machine()
    return llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)


def _precompiled_name(symbol: str, level: Cpu) -> str:
    """It names no compiler: a wheel's code calls nothing of numba's, so it runs beside any release."""
    return f"{symbol}-{level.name}-{_identity(sys.platform, level.architecture, level.name)}.o"


def _identity(*target: object) -> str:
    """A digest of all that the machine code depends on."""
    return xxhash.xxh3_64_hexdigest(_source_digest() + repr(target).encode())


@cache
def _source_digest() -> bytes:
    here = Path(__file__).parent
    sources = [path for pattern in SOURCES for path in sorted(here.glob(pattern))]
    return xxhash.xxh3_64_digest(b"".join(path.read_bytes() for path in sources))


def _numba_version_file() -> Path:
    """Found without importing numba, or the package metadata, either of which would slow every run."""
    package = find_spec("numba")
    if package is None or package.origin is None:
        raise ModuleNotFoundError("No module named 'numba'")
    return Path(package.origin).with_name("_version.py")


def _cache_folder() -> Path:
    # Unlike `Path.home`, this does not raise for a user who has no home.
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "qz")  # noqa: PTH111


def _read_code(path: Path) -> bytes | None:
    with contextlib.suppress(OSError):
        # Never run code from the working folder, where a relative path would lead.
        stored = path.read_bytes() if path.is_absolute() else b""
        if stored[:DIGEST_BYTES] == xxhash.xxh3_64_digest(stored[DIGEST_BYTES:]):
            return stored[DIGEST_BYTES:]
    return None


def _write_code(path: Path, code: bytes) -> None:
    if not path.is_absolute():
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as staging:
        Path(staging, path.name).write_bytes(xxhash.xxh3_64_digest(code) + code)
        Path(staging, path.name).replace(path)

"""Instructions on memory that numba does not offer, and that take no lanes."""

from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils


def _prefetch(_context: Any, data: Any, at: Any) -> Any:
    def lower(_context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        to_read_and_keep = [builder.gep(arguments[0], [arguments[1]]), *map(ir.IntType(32), (0, 3, 1))]
        signature = ir.FunctionType(ir.VoidType(), [one.type for one in to_read_and_keep])
        function = cgutils.get_or_insert_function(builder.module, signature, "llvm.prefetch.p0")
        builder.call(function, to_read_and_keep)

    return types.void(data, types.intp), lower


def _claim(_context: Any, counter: Any) -> Any:
    def lower(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return builder.atomic_rmw("add", arguments[0], ir.IntType(64)(1), "monotonic")

    return types.int64(counter), lower


prefetch: Any = extending.intrinsic(_prefetch)
"""Start to bring the byte at `at` into the cache. It need not exist."""
claim: Any = extending.intrinsic(_claim)
"""The counter's number, which no other thread gets."""

"""Sixteen numbers as one numba value.

LLVM maps them to whatever vector registers the CPU has. The width never varies and nothing is fused or
reordered unasked, so every machine stores the same bits.
"""

import operator
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar, cast

import numba
from llvmlite import ir
from numba import extending, types
from numba.core import cgutils

from quantize_cli.numerics.records import LANES as LANES

# What numba compiles has no Python type. These names say what the kernels pass around.
Lanes: TypeAlias = Any
Pointer: TypeAlias = Any
Record: TypeAlias = Any

Function = TypeVar("Function", bound=Callable[..., Any])
COMPILE_OPTIONS: dict[str, Any] = {
    "error_model": "numpy",
    "forceinline": True,
    "no_rewrites": True,
    "_nrt": False,
}


def compiled(function: Function) -> Function:
    """Mark a function that only kernels call."""
    options: dict[str, Any] = COMPILE_OPTIONS | {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return cast(Function, numba.njit(function, **options))


class LanesType(types.Type):
    def __init__(self, scalar: Any, llvm_scalar: Any) -> None:
        self.scalar = scalar
        self.vector = ir.VectorType(llvm_scalar, LANES)
        super().__init__(f"Lanes({scalar})")


_INT32 = ir.IntType(32)
_FLOATS = LanesType(types.float32, ir.FloatType())
_INTEGERS = LanesType(types.int32, _INT32)
_MASK = LanesType(types.boolean, ir.IntType(1))
extending.register_model(LanesType)(
    lambda manager, lanes: extending.models.PrimitiveModel(manager, lanes, lanes.vector)
)


def _indices(positions: Any) -> Any:
    return ir.Constant(ir.VectorType(_INT32, len(positions)), list(positions))


def _call(builder: Any, name: str, result: Any, arguments: list[Any]) -> Any:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def _spread(context: Any, builder: Any, value: Any, given: Any, wanted: LanesType) -> Any:
    if isinstance(given, LanesType):
        return value
    scalar = context.cast(builder, value, given, wanted.scalar)
    first = builder.insert_element(ir.Constant(wanted.vector, None), scalar, _INT32(0))
    return builder.shuffle_vector(first, first, _indices([0] * LANES))


def _larger(builder: Any, left: Any, right: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", left, right), left, right)


def _smaller(builder: Any, left: Any, right: Any) -> Any:
    return builder.select(builder.fcmp_ordered("<", left, right), left, right)


def _larger_integers(builder: Any, left: Any, right: Any) -> Any:
    return builder.select(builder.icmp_signed(">", left, right), left, right)


def larger(left: Lanes, right: Lanes) -> Lanes:
    """The lane-wise maximum, or `right` where either is NaN."""


def smaller(left: Lanes, right: Lanes) -> Lanes:
    """The lane-wise minimum, or `right` where either is NaN."""


def _define_binary(function: Any, on_floats: Any, on_integers: Any, result: Any = None) -> None:
    """Teach numba `function` on lanes. A scalar on either side is spread over all lanes."""

    def kind(left: Any, right: Any) -> Any:
        return left if isinstance(left, LanesType) else right

    def typer(left: Any, right: Any) -> Any:
        lanes = kind(left, right)
        return (result or lanes) if isinstance(lanes, LanesType) else None

    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        lanes = kind(*signature.args)
        pair = [
            _spread(context, builder, *each, lanes) for each in zip(arguments, signature.args, strict=True)
        ]
        return (on_floats if lanes == _FLOATS else on_integers)(builder, *pair)

    extending.type_callable(function)(lambda context: typer)
    for pair in ((LanesType, LanesType), (LanesType, types.Number), (types.Number, LanesType)):
        extending.lower_builtin(function, *pair)(lower)


for _row in (
    (operator.add, ir.IRBuilder.fadd, ir.IRBuilder.add),
    (operator.iadd, ir.IRBuilder.fadd, ir.IRBuilder.add),
    (operator.sub, ir.IRBuilder.fsub, ir.IRBuilder.sub),
    (operator.mul, ir.IRBuilder.fmul, None),
    (operator.truediv, ir.IRBuilder.fdiv, None),
    (operator.and_, None, ir.IRBuilder.and_),
    (operator.or_, None, ir.IRBuilder.or_),
    (operator.xor, None, ir.IRBuilder.xor),
    (operator.lshift, None, ir.IRBuilder.shl),
    (operator.rshift, None, ir.IRBuilder.lshr),
    (larger, _larger, _larger_integers),
    (smaller, _smaller, None),
):
    _define_binary(*_row)
_define_binary(operator.lt, lambda builder, left, right: builder.fcmp_ordered("<", left, right), None, _MASK)


def _unary(result: Any, emit: Callable[[Any, Any], Any]) -> Any:
    def typer(_context: Any, lanes: Any) -> Any:
        return result(lanes), lambda _context, builder, _signature, arguments: emit(builder, arguments[0])

    return extending.intrinsic(typer)


def _folding(combine: Any) -> Any:
    """Reduce lanes to a scalar by combining halves, in the order that the reference states."""

    def emit(builder: Any, vector: Any) -> Any:
        while (half := vector.type.count // 2) >= 1:
            low = builder.shuffle_vector(vector, vector, _indices(range(half)))
            high = builder.shuffle_vector(vector, vector, _indices(range(half, 2 * half)))
            vector = combine(builder, low, high)
        return builder.extract_element(vector, _INT32(0))

    return _unary(types.float32, emit)


def _folding_each(combine: Any) -> Any:
    """Reduce each of `LANES` runs of lanes in memory as `_folding` would, to one lane of the result.

    Two runs share each step, so this takes a third of the instructions.
    """

    def emit(builder: Any, pointer: Any) -> Any:
        runs = [
            builder.load(_address(builder, pointer, _INT32(run * LANES)), align=1) for run in range(LANES)
        ]
        while (half := len(runs) // 2) >= 1:
            # Picked so that each shuffle is one instruction, and each run ends up in its own lane.
            low = [lane - half + LANES if lane & half else lane for lane in range(LANES)]
            sides = _indices(low), _indices([lane + half for lane in low])
            pairs = zip(runs[:half], runs[half:], strict=True)
            runs = [
                combine(builder, *(builder.shuffle_vector(*pair, side) for side in sides)) for pair in pairs
            ]
        return runs[0]

    return _unary(_FLOATS, emit)


def _magnitude(builder: Any, floats: Any) -> Any:
    bits = builder.and_(builder.bitcast(floats, _INTEGERS.vector), _indices([0x7FFFFFFF] * LANES))
    return builder.bitcast(bits, _FLOATS.vector)


def _rint(builder: Any, floats: Any) -> Any:
    return _call(builder, f"llvm.rint.v{LANES}f32", _FLOATS.vector, [floats])


total = _folding(ir.IRBuilder.fadd)
largest = _folding(_larger)
total_of_each = _folding_each(ir.IRBuilder.fadd)
largest_of_each = _folding_each(_larger)
smallest_of_each = _folding_each(_smaller)
magnitude = _unary(_FLOATS, _magnitude)
rint = _unary(_FLOATS, _rint)
bits_of = _unary(_INTEGERS, lambda builder, floats: builder.bitcast(floats, _INTEGERS.vector))
from_bits = _unary(_FLOATS, lambda builder, integers: builder.bitcast(integers, _FLOATS.vector))
to_integers = _unary(_INTEGERS, lambda builder, floats: builder.fptosi(floats, _INTEGERS.vector))
to_floats = _unary(_FLOATS, lambda builder, integers: builder.sitofp(integers, _FLOATS.vector))


def _intrinsic(typer: Callable[..., Any]) -> Any:
    return extending.intrinsic(typer)


def _variant_flag(name: str) -> Any:
    """A constant that any record gives, so that LLVM drops the branches which a variant does not take."""

    def typer(_context: Any, record: Any) -> Any:
        flag = getattr(record.instance_class.variant, name)
        return types.boolean(record), lambda *_: ir.Constant(ir.IntType(1), flag)

    return extending.intrinsic(typer)


has_integer_codes = _variant_flag("integer_codes")
is_ragged = _variant_flag("ragged")


@_intrinsic
def spread(_context: Any, number: Any) -> Any:
    """`number`, as F32, in every lane."""

    def lower(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return _spread(context, builder, arguments[0], number, _FLOATS)

    return _FLOATS(number), lower


def _ternary(name: str) -> Any:
    def lower(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return _call(builder, f"llvm.{name}.v{LANES}f32", _FLOATS.vector, list(arguments))

    return _intrinsic(lambda _context, left, right, addend: (_FLOATS(left, right, addend), lower))


multiply_add = _ternary("fmuladd")
"""Fused where the CPU can, so the last bit may vary. What is stored has only exact products."""
fused_multiply_add = _ternary("fma")
"""Rounded once on every CPU. One that lacks the instruction calls the C library, which is slow."""


@_intrinsic
def load_nibbles(_context: Any, data: Any, at: Any) -> Any:
    """The four-bit items from `at` on, which is even."""

    def lower(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        start = builder.gep(arguments[0], [builder.lshr(arguments[1], arguments[1].type(1))])
        words = builder.load(builder.bitcast(start, ir.VectorType(_INT32, 2).as_pointer()), align=1)
        spread_words = builder.shuffle_vector(words, words, _indices([lane // 8 for lane in range(LANES)]))
        shifted = builder.lshr(spread_words, _indices([lane % 8 * 4 for lane in range(LANES)]))
        return builder.and_(shifted, _indices([15] * LANES))

    return _INTEGERS(data, types.intp), lower


@_intrinsic
def where(_context: Any, mask: Any, chosen: Any, otherwise: Any) -> Any:
    return chosen(mask, chosen, otherwise), lambda _context, builder, _signature, three: builder.select(
        *three
    )


@_intrinsic
def view(_context: Any, pointer: Any, dtype: Any, offset: Any) -> Any:
    """`pointer`, moved on by `offset` of its own items, as a pointer to `dtype`."""
    result = types.CPointer(dtype.dtype)

    def lower(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return builder.bitcast(builder.gep(arguments[0], [arguments[2]]), context.get_value_type(result))

    return result(pointer, dtype, types.intp), lower


def _is_whole(builder: Any, at: Any, stop: Any) -> Any:
    return builder.icmp_signed(">=", builder.sub(stop, at), at.type(LANES))


def _mask(context: Any, builder: Any, at: Any, stop: Any) -> Any:
    remaining = _spread(context, builder, builder.sub(stop, at), types.intp, _INTEGERS)
    return builder.icmp_signed("<", _indices(range(LANES)), remaining)


@_intrinsic
def before(_context: Any, count: Any, floats: Any) -> Any:
    """The first `count` lanes, and then zeros."""

    def lower(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        mask = _mask(context, builder, arguments[0].type(0), arguments[0])
        return builder.select(mask, arguments[1], ir.Constant(_FLOATS.vector, None))

    return _FLOATS(types.intp, floats), lower


def _address(builder: Any, pointer: Any, at: Any) -> Any:
    return builder.bitcast(
        builder.gep(pointer, [at]), ir.VectorType(pointer.type.pointee, LANES).as_pointer()
    )


def _call_masked(builder: Any, action: str, vector: Any, result: Any, arguments: list[Any]) -> Any:
    return _call(
        builder, f"llvm.masked.{action}.v{LANES}{vector.element.intrinsic_name}.p0", result, arguments
    )


@_intrinsic
def load(_context: Any, pointer: Any, at: Any, stop: Any) -> Any:
    """The items from `at` on, with zeros from `stop` on. Integers are widened to 32 bits."""
    item = pointer.dtype

    def lower(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        address, limits = _address(builder, *arguments[:2]), arguments[1:3]
        vector = address.type.pointee
        slot = cgutils.alloca_once(builder, vector)
        with builder.if_else(_is_whole(builder, *limits), likely=True) as (whole, partial):
            with whole:
                builder.store(builder.load(address, align=1), slot)
            with partial:
                operands = [address, _INT32(1), _mask(context, builder, *limits), ir.Constant(vector, None)]
                builder.store(_call_masked(builder, "load", vector, vector, operands), slot)
        lanes = builder.load(slot)
        if item.bitwidth == 32:
            return lanes
        return (builder.sext if item.signed else builder.zext)(lanes, _INTEGERS.vector)

    return (_FLOATS if item == types.float32 else _INTEGERS)(pointer, types.intp, types.intp), lower


@_intrinsic
def store(_context: Any, pointer: Any, at: Any, stop: Any, lanes: Any) -> Any:
    """Write the lanes from `at` on, but nothing from `stop` on. Integers keep their low bits."""

    def lower(context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        address, limits = _address(builder, *arguments[:2]), arguments[1:3]
        vector = address.type.pointee
        items = arguments[3] if pointer.dtype.bitwidth == 32 else builder.trunc(arguments[3], vector)
        with builder.if_else(_is_whole(builder, *limits), likely=True) as (whole, partial):
            with whole:
                builder.store(items, address, align=1)
            with partial:
                _call_masked(
                    builder,
                    "store",
                    vector,
                    ir.VoidType(),
                    [items, address, _INT32(1), _mask(context, builder, *limits)],
                )

    return types.void(pointer, types.intp, types.intp, lanes), lower


@compiled
def load_whole(pointer: Pointer, at: int) -> Lanes:
    return load(pointer, at, at + LANES)


@compiled
def store_whole(pointer: Pointer, at: int, lanes: Lanes) -> None:
    store(pointer, at, at + LANES, lanes)

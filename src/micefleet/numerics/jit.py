"""Compilation options, and vector operations for numba kernels.

Design rows are too short for the compiler's own vectoriser, and it may reorder sums. These operations
compile to whatever SIMD the processor has, and always add in the same order.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import njit, types
from numba.extending import intrinsic, models, register_model

from micefleet.numerics.numba_internals import LEAN_OPTIONS, array_data, cache_on_disk, target_features

LANES = 8
#: The lanes of `load_wide`, for loops that wait on arithmetic rather than on memory.
WIDE = 16
_INT32 = ir.IntType(32)
_OPTIONS: dict[str, Any] = {"nogil": True, "error_model": "numpy", **LEAN_OPTIONS}


def kernel(function: Callable[..., Any]) -> Any:
    compiled: Any = njit(function, **_OPTIONS)
    cache_on_disk(compiled, function)
    return compiled


def inlined(function: Callable[..., Any]) -> Any:
    return njit(function, inline="always", **_OPTIONS)


def _operation(definition: Callable[..., Any]) -> Any:
    """Callers leave out the definition's first argument, which is numba's typing context."""
    return intrinsic(definition)


class _Vector(types.Type):
    def __init__(self, dtype: types.Number, lanes: int = LANES) -> None:
        self.dtype, self.lanes = dtype, lanes
        super().__init__(name=f"Vector({dtype}, {lanes})")


@register_model(_Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: _Vector) -> None:
        lane = manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, ir.VectorType(lane, vector.lanes))


def _address(context: Any, builder: Any, signature: Any, args: Any, content: Any) -> Any:
    """Pointer to content of an LLVM type, at a flat offset in a C-contiguous array."""
    data = array_data(context, builder, signature.args[0], args[0])
    offset = context.cast(builder, args[1], signature.args[1], types.intp)
    return builder.bitcast(builder.gep(data, [offset]), content.as_pointer())


def _lanes(lanes: Any) -> Any:
    return ir.Constant(ir.VectorType(_INT32, len(lanes)), list(lanes))


def _shuffle(builder: Any, vector: Any, lanes: Any) -> Any:
    return builder.shuffle_vector(vector, vector, _lanes(lanes))


def _lesser(builder: Any, left: Any, right: Any) -> Any:
    return builder.select(builder.fcmp_ordered("<", left, right), left, right)


def _fold(builder: Any, vector: Any) -> Any:
    half = vector.type.count // 2
    return builder.fadd(
        _shuffle(builder, vector, range(half)), _shuffle(builder, vector, range(half, 2 * half))
    )


def _emit_load(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    vector = context.get_value_type(signature.return_type)
    return builder.load(_address(context, builder, signature, args, vector), align=4)


@_operation
def load(_: Any, array: Any, offset: Any) -> Any:
    return _Vector(array.dtype)(array, offset), _emit_load


@_operation
def load_wide(_: Any, array: Any, offset: Any) -> Any:
    return _Vector(array.dtype, WIDE)(array, offset), _emit_load


@_operation
def load_bits(_: Any, array: Any, offset: Any) -> Any:
    """The bits of a byte, lowest first, as float32 zeros and ones."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        byte = builder.load(_address(context, builder, signature, args, ir.IntType(8)))
        vector = context.get_value_type(signature.return_type)
        bits = builder.bitcast(byte, ir.VectorType(ir.IntType(1), LANES))
        return builder.select(bits, vector([1.0] * LANES), vector([0.0] * LANES))

    return _Vector(types.float32)(array, offset), emit


@_operation
def add_where_bits(_: Any, array: Any, offset: Any, addend: Any, total: Any) -> Any:
    """The sum in those lanes whose bits are set, from a byte on, and `total` in the rest."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        word = builder.load(_address(context, builder, signature, args, ir.IntType(total.lanes)), align=1)
        bits = builder.bitcast(word, ir.VectorType(ir.IntType(1), total.lanes))
        return builder.select(bits, builder.fadd(args[3], args[2]), args[3])

    return total(array, offset, total, total), emit


@_operation
def have_bit(_: Any, array: Any, offset: Any, bit: Any) -> Any:
    """A uint64 that tells which of 64 bytes have this bit set."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        run = ir.VectorType(ir.IntType(8), 64)
        own = builder.shl(run.element(1), builder.trunc(args[2], run.element))
        wanted = _shuffle(builder, builder.insert_element(run(ir.Undefined), own, _INT32(0)), [0] * 64)
        found = builder.and_(builder.load(_address(context, builder, signature, args, run), align=1), wanted)
        return builder.bitcast(builder.icmp_unsigned("==", found, wanted), ir.IntType(64))

    return types.uint64(array, offset, types.intp), emit


@_operation
def lowest_bit(_: Any, word: Any) -> Any:
    """The place of the lowest bit that is set in a uint64."""
    return word(word), lambda context, builder, signature, args: builder.cttz(args[0], ir.IntType(1)(1))


@_operation
def store(_: Any, array: Any, offset: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(args[2], _address(context, builder, signature, args, args[2].type), align=4)

    return types.void(array, offset, _Vector(array.dtype, vector.lanes)), emit


@_operation
def prefetch(_: Any, array: Any, offset: Any) -> Any:
    """Ask for a cache line early. Any offset is safe."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        address = _address(context, builder, signature, args, ir.IntType(8))
        shape = ir.FunctionType(ir.VoidType(), [address.type, _INT32, _INT32, _INT32])
        function = builder.module.declare_intrinsic("llvm.prefetch.p0", fnty=shape)
        builder.call(function, [address, _INT32(0), _INT32(3), _INT32(1)])

    return types.void(array, offset), emit


@_operation
def splat(_: Any, value: Any, model: Any) -> Any:
    """A vector of the model's type, with a number in every lane."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        first = builder.insert_element(args[1].type(ir.Undefined), args[0], _INT32(0))
        return _shuffle(builder, first, [0] * model.lanes)

    return model(model.dtype, model), emit


@_operation
def wide_zeros(_: Any, array: Any) -> Any:
    """In the array's precision."""
    vector = _Vector(array.dtype, WIDE)
    return vector(array), lambda context, *_: context.get_value_type(vector)(None)


@_operation
def like(_: Any, array: Any, vector: Any) -> Any:
    """The lanes in the array's precision."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        change = builder.fpext if array.dtype.bitwidth > vector.dtype.bitwidth else builder.fptrunc
        wanted = context.get_value_type(signature.return_type)
        return args[1] if array.dtype == vector.dtype else change(args[1], wanted)

    return _Vector(array.dtype, vector.lanes)(array, vector), emit


@_operation
def plus(_: Any, left: Any, right: Any) -> Any:
    name = "fadd" if isinstance(left.dtype, types.Float) else "add"
    return left(left, left), lambda context, builder, signature, args: getattr(builder, name)(*args)


@_operation
def minus(_: Any, left: Any, right: Any) -> Any:
    return left(left, left), lambda context, builder, signature, args: builder.fsub(*args)


@_operation
def divide(_: Any, left: Any, right: Any) -> Any:
    return left(left, left), lambda context, builder, signature, args: builder.fdiv(*args)


@_operation
def first_lane(_: Any, vector: Any) -> Any:
    return vector.dtype(vector), lambda context, builder, signature, args: builder.extract_element(
        args[0], _INT32(0)
    )


@_operation
def multiply(_: Any, left: Any, right: Any) -> Any:
    return left(left, left), lambda context, builder, signature, args: builder.fmul(*args)


@_operation
def multiply_add(_: Any, left: Any, right: Any, addend: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        name = f"llvm.fmuladd.v{left.lanes}f{left.dtype.bitwidth}"
        shape = ir.FunctionType(args[0].type, [args[0].type] * 3)
        return builder.call(builder.module.declare_intrinsic(name, fnty=shape), args)

    return left(left, left, left), emit


@_operation
def registers(_: Any, vector: Any) -> Any:
    """How many registers the vector fills, as a constant that the compiler can fold."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        bits = 512 if "+avx512f" in target_features(context) else 256
        return context.get_constant(types.intp, vector.lanes * vector.dtype.bitwidth // bits)

    return types.intp(vector), emit


@_operation
def count_below(_: Any, vector: Any, limits: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        bits = builder.bitcast(builder.fcmp_ordered("<", *args), ir.IntType(vector.lanes))
        return builder.zext(builder.ctpop(bits), context.get_value_type(types.intp))

    return types.intp(vector, vector), emit


@_operation
def least_above(_: Any, vector: Any, floors: Any, best: Any) -> Any:
    """In each lane `best`, or the vector's value if that lies between the floor and it."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        above = builder.select(builder.fcmp_ordered(">", args[0], args[1]), args[0], args[2])
        return _lesser(builder, above, args[2])

    return vector(vector, vector, vector), emit


@_operation
def least_lane(_: Any, vector: Any) -> Any:
    """In every lane."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        least, apart = args[0], vector.lanes
        while apart := apart // 2:
            least = _lesser(
                builder, least, _shuffle(builder, least, [at ^ apart for at in range(vector.lanes)])
            )
        return least

    return vector(vector), emit


@_operation
def fold(_: Any, vector: Any) -> Any:
    """The sum of the vector's two halves."""
    half = _Vector(vector.dtype, vector.lanes // 2)
    return half(vector), lambda context, builder, signature, args: _fold(builder, args[0])


@_operation
def four_sums(_: Any, vectors: Any) -> Any:
    """The sum of the lanes of each of four vectors, as one."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        def pairs_added(left: Any, right: Any) -> Any:
            even, odd = (builder.shuffle_vector(left, right, _lanes(range(first, 8, 2))) for first in (0, 1))
            return builder.fadd(even, odd)

        a, b, c, d = (_fold(builder, builder.extract_value(args[0], each)) for each in range(4))
        return pairs_added(pairs_added(a, b), pairs_added(c, d))

    return _Vector(vectors.dtype.dtype, 4)(vectors), emit

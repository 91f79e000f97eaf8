"""Compilation options, and eight-lane vector operations for numba kernels.

Design rows are too short for the compiler's own vectoriser, and it may reorder sums. These operations
compile to whatever SIMD the processor has, and always add in the same order.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.core.caching import FunctionCache
from numba.core.runtime import rtsys
from numba.extending import intrinsic, models, register_model

LANES = 8
_INT32 = ir.IntType(32)
_OPTIONS: dict[str, Any] = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}


class _QuickCache(FunctionCache):
    def load_overload(self, sig: Any, target_context: Any) -> Any:
        """Numba would first ready its whole compiler, which costs a third of a second and is not needed."""
        try:
            rtsys.initialize(target_context)
            return self._load_overload(sig, target_context)
        except (AttributeError, OSError):
            return super().load_overload(sig, target_context)


def kernel(function: Callable[..., Any]) -> Any:
    compiled: Any = njit(function, **_OPTIONS)
    # In a locked-down container no folder may be writable, and then each process compiles for itself.
    with suppress(RuntimeError):
        compiled._cache = _QuickCache(function)
    return compiled


def inlined(function: Callable[..., Any]) -> Any:
    return njit(function, inline="always", **_OPTIONS)


def _operation(definition: Callable[..., Any]) -> Any:
    """Callers leave out the definition's first argument, which is numba's typing context."""
    return intrinsic(definition)


class _Vector(types.Type):
    def __init__(self, dtype: types.Float) -> None:
        self.dtype = dtype
        super().__init__(name=f"Vector({dtype})")


@register_model(_Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: _Vector) -> None:
        super().__init__(manager, vector, ir.VectorType(manager.lookup(vector.dtype).get_value_type(), LANES))


def _address(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    """Pointer to the vector at a flat offset in a C-contiguous array."""
    data = context.make_array(signature.args[0])(context, builder, args[0]).data
    offset = context.cast(builder, args[1], signature.args[1], types.intp)
    vector = context.get_value_type(_Vector(signature.args[0].dtype))
    return builder.bitcast(builder.gep(data, [offset]), vector.as_pointer())


def _shuffle(builder: Any, vector: Any, lanes: Any) -> Any:
    return builder.shuffle_vector(vector, vector, ir.Constant(ir.VectorType(_INT32, len(lanes)), list(lanes)))


@_operation
def load(_: Any, array: Any, offset: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(_address(context, builder, signature, args), align=4)

    return _Vector(array.dtype)(array, offset), emit


@_operation
def store(_: Any, array: Any, offset: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(args[2], _address(context, builder, signature, args), align=4)

    return types.void(array, offset, _Vector(array.dtype)), emit


@_operation
def prefetch(_: Any, array: Any, offset: Any) -> Any:
    """Ask for a cache line early. Any offset is safe."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        address = builder.bitcast(_address(context, builder, signature, args), cgutils.voidptr_t)
        shape = ir.FunctionType(ir.VoidType(), [address.type, _INT32, _INT32, _INT32])
        function = cgutils.get_or_insert_function(builder.module, shape, "llvm.prefetch.p0")
        builder.call(function, [address, _INT32(0), _INT32(3), _INT32(1)])

    return types.void(array, offset), emit


@_operation
def splat(_: Any, value: Any) -> Any:
    """A number in every lane."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        empty = ir.Constant(context.get_value_type(signature.return_type), ir.Undefined)
        return _shuffle(builder, builder.insert_element(empty, args[0], _INT32(0)), [0] * LANES)

    return _Vector(value)(value), emit


@_operation
def like(_: Any, array: Any, vector: Any) -> Any:
    """The lanes in the array's precision."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        change = builder.fpext if array.dtype.bitwidth > vector.dtype.bitwidth else builder.fptrunc
        wanted = context.get_value_type(signature.return_type)
        return args[1] if array.dtype == vector.dtype else change(args[1], wanted)

    return _Vector(array.dtype)(array, vector), emit


@_operation
def plus(_: Any, left: Any, right: Any) -> Any:
    return left(left, left), lambda context, builder, signature, args: builder.fadd(*args)


@_operation
def multiply(_: Any, left: Any, right: Any) -> Any:
    return left(left, left), lambda context, builder, signature, args: builder.fmul(*args)


@_operation
def multiply_add(_: Any, left: Any, right: Any, addend: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        name = f"llvm.fmuladd.v{LANES}f{left.dtype.bitwidth}"
        shape = ir.FunctionType(args[0].type, [args[0].type] * 3)
        return builder.call(cgutils.get_or_insert_function(builder.module, shape, name), args)

    return left(left, left, left), emit


@_operation
def fits_one_register(_: Any, array: Any) -> Any:
    """Whether the array is float32, as a constant that the compiler can fold."""
    return types.boolean(array), lambda *_: ir.IntType(1)(array.dtype == types.float32)


@_operation
def lane_sum(_: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        sums = args[0]
        for half in (4, 2, 1):
            sums = builder.fadd(
                _shuffle(builder, sums, range(half)), _shuffle(builder, sums, range(half, 2 * half))
            )
        return builder.extract_element(sums, _INT32(0))

    return vector.dtype(vector), emit

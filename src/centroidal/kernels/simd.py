"""SIMD vectors of float64, float32 or int32 that a numba kernel can use like scalars.

LLVM vectorizes long loops itself, but for a row of a few features the loop prologue costs more than
the sum. Each lane rounds exactly as the scalar operation does.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils, config
from numba.core.codegen import get_host_cpu_features
from numba.extending import intrinsic, models, overload, register_model

# The CPU features that numba compiles for. They are part of its cache key, so cached kernels have
# the same lane count.
_CONFIGURED_FEATURES = config.CPU_FEATURES  # type: ignore[attr-defined]
CPU_FEATURES = (
    get_host_cpu_features() if _CONFIGURED_FEATURES is None else _CONFIGURED_FEATURES
).split(",")
FLOAT64_LANE_COUNT = 4
FLOAT32_LANE_COUNT = 16 if "+avx512bw" in CPU_FEATURES else 8  # also for int32
_intrinsic: Callable[[Callable[..., Any]], Any] = intrinsic
_register_model: Any = register_model


class _VectorType(types.Type):
    def __init__(self, dtype: Any) -> None:
        super().__init__(f"SimdVector({dtype})")
        self.bit_width = dtype.bitwidth
        self.is_integer = isinstance(dtype, types.Integer)


def _get_llvm_type(vector_type: _VectorType) -> Any:
    if vector_type.bit_width == 64:
        return ir.VectorType(ir.DoubleType(), FLOAT64_LANE_COUNT)
    return ir.VectorType(
        ir.IntType(32) if vector_type.is_integer else ir.FloatType(), FLOAT32_LANE_COUNT
    )


_register_model(_VectorType)(
    lambda manager, vector_type: models.PrimitiveModel(
        manager, vector_type, _get_llvm_type(vector_type)
    )
)


def _emit_address(context: Any, builder: Any, signature: Any, operands: Any) -> Any:
    array = signature.args[0]
    start = context.make_array(array)(context, builder, operands[0]).data
    pointer = _get_llvm_type(_VectorType(array.dtype)).as_pointer()
    return builder.bitcast(builder.gep(start, [operands[1]]), pointer)


@_intrinsic
def load_vector(_context: Any, array: Any, index: Any) -> Any:
    """Load a vector from a C-ordered array at the flat `index`."""

    def emit(context: Any, builder: Any, signature: Any, operands: Any) -> Any:
        return builder.load(_emit_address(context, builder, signature, operands), align=1)

    return _VectorType(array.dtype)(array, index), emit


@_intrinsic
def load_float64_vector(_context: Any, array: Any, index: Any) -> Any:
    """Load `FLOAT64_LANE_COUNT` values of a float32 or float64 array at the flat `index`."""
    vector_type = _VectorType(types.float64)

    def emit(context: Any, builder: Any, _signature: Any, operands: Any) -> Any:
        start = context.make_array(array)(context, builder, operands[0]).data
        stored_type = ir.VectorType(context.get_data_type(array.dtype), FLOAT64_LANE_COUNT)
        address = builder.bitcast(builder.gep(start, [operands[1]]), stored_type.as_pointer())
        values = builder.load(address, align=1)
        is_float64 = array.dtype == types.float64
        return values if is_float64 else builder.fpext(values, _get_llvm_type(vector_type))

    return vector_type(array, index), emit


@_intrinsic
def get_lane(_context: Any, vector: Any, index: Any) -> Any:
    """Return the lane at `index` of a float64 vector."""
    return types.float64(vector, index), lambda _target, builder, _, pair: builder.extract_element(
        *pair
    )


@_intrinsic
def select_minimum(_context: Any, a: Any, b: Any) -> Any:
    """Return the lower value in each lane of two float vectors without NaN."""
    return a(a, b), lambda _target, builder, _, pair: builder.select(
        builder.fcmp_ordered("<", *pair), *pair
    )


@_intrinsic
def store_vector(_context: Any, array: Any, index: Any, value: Any) -> Any:
    """Store a vector into a C-ordered array at the flat `index`."""

    def emit(context: Any, builder: Any, signature: Any, operands: Any) -> None:
        builder.store(operands[2], _emit_address(context, builder, signature, operands), align=1)

    return types.void(array, index, _VectorType(array.dtype)), emit


@_intrinsic
def broadcast_vector(_context: Any, values: Any) -> Any:
    """Return a vector whose lanes repeat the tuple `values`."""
    vector_type = _VectorType(values.dtype)

    def emit(_target: Any, builder: Any, _signature: Any, operands: Any) -> Any:
        vector = _get_llvm_type(vector_type)(ir.Undefined)
        for index in range(vector.type.count):
            value = builder.extract_value(operands[0], index % values.count)
            vector = builder.insert_element(vector, value, ir.IntType(32)(index))
        return vector

    return vector_type(values), emit


@_intrinsic
def fma(_context: Any, a: Any, b: Any, c: Any) -> Any:
    """Return a * b + c with a single rounding, for floats or vectors.

    In an int32 vector, each lane of `a` and `b` packs two int16 values, and both products are
    added.
    """

    def emit(_target: Any, builder: Any, _signature: Any, operands: Any) -> Any:
        if not isinstance(a, _VectorType):
            return builder.fma(*operands)
        if a.is_integer:
            return builder.add(_emit_paired_products(builder, *operands[:2]), operands[2])
        vector = _get_llvm_type(a)
        function_type = ir.FunctionType(vector, [vector] * 3)
        name = f"llvm.fma.v{vector.count}f{a.bit_width}"
        return builder.call(
            cgutils.get_or_insert_function(builder.module, function_type, name), operands
        )

    return a(a, b, c), emit


def _emit_paired_products(builder: Any, a: Any, b: Any) -> Any:
    """Emit the int16 multiply-add in the pattern that LLVM lowers to `pmaddwd` on x86."""
    int16_type, int32_type = (
        ir.VectorType(ir.IntType(bits), 2 * FLOAT32_LANE_COUNT) for bits in (16, 32)
    )
    products = builder.mul(
        *(builder.sext(builder.bitcast(operand, int16_type), int32_type) for operand in (a, b))
    )
    halves = (a.type(list(range(parity, int16_type.count, 2))) for parity in (0, 1))
    return builder.add(*(builder.shuffle_vector(products, products, half) for half in halves))


@_intrinsic
def convert_to_float32(_context: Any, a: Any) -> Any:
    """Convert an int32 or float32 vector to float32."""
    vector_type = _VectorType(types.float32)

    def emit(_target: Any, builder: Any, _signature: Any, operands: Any) -> Any:
        return (
            builder.sitofp(operands[0], _get_llvm_type(vector_type))
            if a.is_integer
            else operands[0]
        )

    return vector_type(a), emit


def _overload_operator(operation: Any, instruction: str) -> None:
    @_intrinsic
    def apply(_context: Any, a: Any, b: Any) -> Any:
        return a(a, b), lambda _target, builder, _, pair: getattr(builder, instruction)(*pair)

    # Not annotated: numba requires the same signature as the returned lambda.
    @overload(operation)
    def select_implementation(a, b):  # type: ignore[no-untyped-def]
        return (lambda a, b: apply(a, b)) if isinstance(a, _VectorType) and a == b else None


_overload_operator(operator.add, "fadd")
_overload_operator(operator.sub, "fsub")
_overload_operator(operator.mul, "fmul")
overload(operator.neg)(
    lambda a: (lambda a: a * broadcast_vector((-1.0,))) if a == _VectorType(types.float64) else None
)

"""A short vector of floats that stays in the processor's registers, for use in Numba functions.

Numba has no such type, and its compiler does not find a matrix product's best loop by itself. LLVM
spreads a vector over as many registers as it needs, so these work on any processor.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import numpy.typing as npt
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic, models, register_model

Floats = npt.NDArray[np.float32]

_, _, _PROCESSOR_FEATURES = cpu_target.target_context.codegen().magic_tuple()
HAS_AVX512 = "+avx512f" in _PROCESSOR_FEATURES

_INT32 = ir.IntType(32)


class Vector(types.Type):
    """The Numba type of a vector of `width` float32 values."""

    def __init__(self, width: int) -> None:
        self.width = width
        super().__init__(name=f"Vector({width})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, ir.VectorType(ir.FloatType(), vector.width))


@intrinsic(prefer_literal=True)
def load(_: Any, array: Any, start: Any, width: Any) -> Any:
    """Load `width` floats from the flat index `start` on. The width must be a constant."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address = _address(context, builder, array, *arguments[:2])
        return builder.load(address, align=4, typ=context.get_value_type(signature.return_type))

    return Vector(width.literal_value)(array, types.intp, width), generate


@intrinsic(prefer_literal=True)
def repeat(_: Any, scalar: Any, width: Any) -> Any:
    """Return a vector that holds the scalar `width` times. The width must be a constant."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _broadcast(builder, arguments[0], context.get_value_type(signature.return_type))

    return Vector(width.literal_value)(types.float32, width), generate


@intrinsic
def store(_: Any, array: Any, start: Any, vector: Any) -> Any:
    """Write the vector from the flat index `start` on."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        address = _address(context, builder, array, *arguments[:2])
        values = arguments[2]
        builder.store(values, builder.bitcast(address, values.type.as_pointer()), align=4)

    return types.void(array, types.intp, vector), generate


@intrinsic
def multiply_add(_: Any, factor: Any, vector: Any, total: Any) -> Any:
    """Return `factor * vector + total`, where `factor` is a scalar."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        scalar, values, sums = arguments
        product = builder.fmul(_broadcast(builder, scalar, values.type), values, flags=["contract"])
        return builder.fadd(product, sums, flags=["contract"])

    return vector(types.float32, vector, total), generate


@intrinsic
def add(_: Any, first: Any, second: Any) -> Any:
    """Return the sum of two vectors."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.fadd(*arguments)

    return first(first, second), generate


@intrinsic
def maximum(_: Any, first: Any, second: Any) -> Any:
    """Return the larger of two vectors in each element, or the first where either is NaN."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        left, right = arguments
        return builder.select(builder.fcmp_ordered("<", left, right), right, left)

    return first(first, second), generate


@intrinsic
def prefetch(_: Any, array: Any, index: Any) -> Any:
    """Start to bring a flat index into the second-level cache. It may lie outside the array."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        address = builder.bitcast(_address(context, builder, array, *arguments), cgutils.voidptr_t)
        function_type = ir.FunctionType(ir.VoidType(), [address.type, _INT32, _INT32, _INT32])
        function = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
        for_reading = _INT32(0)
        second_level = _INT32(2)
        as_data = _INT32(1)
        builder.call(function, [address, for_reading, second_level, as_data])

    return types.void(array, types.intp), generate


def _address(context: Any, builder: Any, array_type: Any, array: Any, index: Any) -> Any:
    return builder.gep(context.make_array(array_type)(context, builder, array).data, [index])


def _broadcast(builder: Any, scalar: Any, vector_type: Any) -> Any:
    first = builder.insert_element(vector_type(ir.Undefined), scalar, _INT32(0))
    return builder.shuffle_vector(first, first, ir.VectorType(_INT32, vector_type.count)(None))

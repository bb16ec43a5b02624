"""A SIMD vector of sixteen float32 lanes for numba, which by itself vectorizes loops this short poorly or not at all.

Arithmetic mixes lanes and scalars, and a comparison gives lanes of 0 and 1. These functions exist only inside kernels.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import lower_builtin, lower_cast, models, register_model

LANE_COUNT = 16
_FLOATS, _INTEGERS = ir.VectorType(ir.FloatType(), LANE_COUNT), ir.VectorType(ir.IntType(32), LANE_COUNT)
_FAST_MATH = ("reassoc", "contract", "arcp", "nsz")
_EXP2_COEFFICIENTS = (1.0, 0.6931471806, 0.2402265070, 0.0555041087, 0.0096181291, 0.0013333558, 0.0001540353)
"""The Taylor series of 2^x, accurate to 2e-7 within ±0.5."""


class _Lanes(types.Type):
    def __init__(self) -> None:
        super().__init__("Lanes")


_LANES = _Lanes()
register_model(_Lanes)(lambda manager, numba_type: models.PrimitiveModel(manager, numba_type, _FLOATS))


@lower_cast(types.Number, _Lanes)
def _broadcast_scalar(context: Any, builder: Any, scalar_type: Any, _: Any, value: Any) -> Any:
    scalar = context.cast(builder, value, scalar_type, types.float32)
    first = builder.insert_element(_FLOATS(None), scalar, ir.IntType(32)(0))
    return builder.shuffle_vector(first, first, _INTEGERS(None))


def _define_function(result: Any, *parameters: Any, overload: Any = None) -> Callable[[Any], Any]:
    """A decorator that makes an LLVM code generator callable in kernels, or makes it implement `overload` on lanes.

    The generator receives the IR builder and then the arguments. A leading `types.Array` arrives as a data pointer.
    """

    def register_generator(generate_code: Any) -> Any:
        class Typing(AbstractTemplate):
            key = overload or generate_code

            def generic(self, args: Any, _: Any) -> Any:
                signature = result(args[0] if parameters[0] is types.Array else parameters[0], *parameters[1:])
                return signature if overload is None or _LANES in args else None

        @lower_builtin(Typing.key, *parameters)
        def lower_call(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            if parameters[0] is types.Array:
                args = context.make_array(signature.args[0])(context, builder, args[0]).data, *args[1:]
            return generate_code(builder, *args)

        infer_global(Typing.key, types.Function(Typing))
        return generate_code

    return register_generator


def _define_operator(functions: tuple[Any, ...], generate_code: Callable[[Any, Any, Any], Any]) -> None:
    for function in functions:
        _define_function(_LANES, _LANES, _LANES, overload=function)(generate_code)


def _call_llvm(builder: Any, name: str, return_type: Any, *values: Any) -> Any:
    signature = ir.FunctionType(return_type, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), values, fastmath=_FAST_MATH)


_define_operator((operator.add, operator.iadd), lambda builder, a, b: builder.fadd(a, b, flags=_FAST_MATH))
_define_operator((operator.sub, operator.isub), lambda builder, a, b: builder.fsub(a, b, flags=_FAST_MATH))
_define_operator((operator.mul, operator.imul), lambda builder, a, b: builder.fmul(a, b, flags=_FAST_MATH))
_define_operator((operator.truediv,), lambda builder, a, b: builder.fdiv(a, b))
_define_operator((operator.gt,), lambda builder, a, b: builder.uitofp(builder.fcmp_ordered(">", a, b), _FLOATS))
_define_operator((min,), lambda builder, a, b: builder.select(builder.fcmp_ordered("<", a, b), a, b))
_define_operator((max,), lambda builder, a, b: builder.select(builder.fcmp_ordered(">", a, b), a, b))
fill_lanes = _define_function(_LANES, _LANES)(lambda builder, lanes: lanes)
floor_lanes = _define_function(_LANES, _LANES)(lambda builder, x: _call_llvm(builder, "llvm.floor.v16f32", _FLOATS, x))


@_define_function(_LANES, types.Array, types.intp)
def load_lanes(builder: Any, data: Any, start: Any) -> Any:
    """From a contiguous float32 array, indexed as flat."""
    return builder.load(builder.bitcast(builder.gep(data, [start]), _FLOATS.as_pointer()), align=4)


@_define_function(types.none, types.Array, types.intp, _LANES)
def store_lanes(builder: Any, data: Any, start: Any, lanes: Any) -> None:
    builder.store(lanes, builder.bitcast(builder.gep(data, [start]), _FLOATS.as_pointer()), align=4)


@_define_function(types.float32, _LANES)
def sum_lanes(builder: Any, lanes: Any) -> Any:
    return _call_llvm(builder, "llvm.vector.reduce.fadd.v16f32", ir.FloatType(), ir.FloatType()(0), lanes)


@_define_function(types.boolean, _LANES)
def is_any_positive(builder: Any, lanes: Any) -> Any:
    bits = builder.bitcast(builder.fcmp_ordered(">", lanes, _FLOATS(None)), ir.IntType(LANE_COUNT))
    return builder.icmp_unsigned("!=", bits, bits.type(0))


@_define_function(_LANES, _LANES)
def compute_exp2(builder: Any, lanes: Any) -> Any:
    """For exponents within ±120."""
    integer_part = _call_llvm(builder, "llvm.rint.v16f32", _FLOATS, lanes)
    fraction, series = builder.fsub(lanes, integer_part), _FLOATS([_EXP2_COEFFICIENTS[-1]] * LANE_COUNT)
    for term in _EXP2_COEFFICIENTS[-2::-1]:
        series = _call_llvm(builder, "llvm.fmuladd.v16f32", _FLOATS, series, fraction, _FLOATS([term] * LANE_COUNT))
    exponent = builder.shl(builder.fptosi(integer_part, _INTEGERS), _INTEGERS([23] * LANE_COUNT))
    return builder.bitcast(builder.add(builder.bitcast(series, _INTEGERS), exponent), _FLOATS)


@_define_function(types.UniTuple(_LANES, 4), types.Array, types.intp, _LANES)
def gather_bytes(builder: Any, words: Any, start: Any, offsets: Any) -> Any:
    """The four bytes, lowest first, of a flat uint32 array at `start` plus each of the integers in `offsets`."""
    first, indices, gathered = builder.gep(words, [start]), builder.fptosi(offsets, _INTEGERS), _INTEGERS(None)
    for lane in map(ir.IntType(32), range(LANE_COUNT)):
        word = builder.load(builder.gep(first, [builder.extract_element(indices, lane)]))
        gathered = builder.insert_element(gathered, word, lane)
    shifted = (builder.lshr(gathered, _INTEGERS([8 * byte] * LANE_COUNT)) for byte in range(4))
    parts = [builder.sitofp(builder.and_(value, _INTEGERS([255] * LANE_COUNT)), _FLOATS) for value in shifted]
    return cgutils.pack_array(builder, parts)

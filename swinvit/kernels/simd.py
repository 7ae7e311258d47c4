"""A vector of 16 fp32 values for numba, whose own vectoriser leaves short loops and scattered loads alone.

Arithmetic works lane by lane, and a number stands for a vector that is full of it.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

from swinvit.kernels.compiling import compiled

LANES = 16
Vector = Any  # it exists only within compiled code

_INT = ir.IntType(32)
_WORD = ir.IntType(64)
_FLOATS = ir.VectorType(ir.FloatType(), LANES)
_INTS = ir.VectorType(_INT, LANES)
_ALIGNMENT = _INT(4)
_READ_DATA_SOON = _INT(0), _INT(2), _INT(1)  # to llvm.prefetch
_MAY_FUSE = ("contract",)  # a product with a sum

MANTISSA_BITS = 23
EXPONENT_BIAS = 127
MIN_EXPONENT = -40.0  # of `exp`. Products of smaller results could be subnormal numbers, which are slow


class VectorType(types.Type):
    def __init__(self) -> None:
        super().__init__("Vector")


@register_model(VectorType)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, _FLOATS)


_VECTOR = VectorType()


def _repeated(builder: Any, value: Any) -> Any:
    first = builder.insert_element(ir.VectorType(value.type, LANES)(ir.Undefined), value, _INT(0))
    return builder.shuffle_vector(first, first, _INTS([0] * LANES))


def _as_vector(context: Any, builder: Any, value: Any, numba_type: Any) -> Any:
    if numba_type == _VECTOR:
        return value
    return _repeated(builder, context.cast(builder, value, numba_type, types.float32))


def _call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)


def _lane_by_lane(build: Callable[[Any, Any, Any], Any]) -> Any:
    """Makes a function of two vectors from one that emits its instructions."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return build(builder, *(_as_vector(context, builder, *each) for each in zip(arguments, signature.args)))

    return intrinsic(lambda _, first, second: (_VECTOR(first, second), generate))


def _define(instruction: str, *operators: Any) -> None:
    apply = _lane_by_lane(lambda builder, a, b: getattr(builder, instruction)(a, b, flags=_MAY_FUSE))
    for each in operators:
        overload(each)(lambda a, b: (lambda a, b: apply(a, b)) if _VECTOR in (a, b) else None)


_define("fadd", operator.add, operator.iadd)
_define("fsub", operator.sub)
_define("fmul", operator.mul)
_define("fdiv", operator.truediv)


@_lane_by_lane
def at_least(builder: Any, values: Any, least: Any) -> Any:
    """A NaN among the values stays."""
    return builder.select(builder.fcmp_ordered("<", values, least), least, values)


@_lane_by_lane
def at_most(builder: Any, values: Any, ceiling: Any) -> Any:
    """A NaN among the values becomes the ceiling."""
    return builder.select(builder.fcmp_ordered("<", values, ceiling), values, ceiling)


@_lane_by_lane
def is_within(builder: Any, values: Any, bound: Any) -> Any:
    """Returns 1 where a value is no further from zero than the bound, and 0 elsewhere."""
    sizes = _call(builder, f"llvm.fabs.v{LANES}f32", _FLOATS, values)
    return builder.uitofp(builder.fcmp_ordered("<=", sizes, bound), _FLOATS)


@_lane_by_lane
def with_sign_of(builder: Any, values: Any, signs: Any) -> Any:
    return _call(builder, f"llvm.copysign.v{LANES}f32", _FLOATS, values, signs)


@_lane_by_lane
def _times_two_to(builder: Any, values: Any, powers: Any) -> Any:
    # Adding 2**23 leaves a whole number in the lowest bits, from where it is shifted into the exponent.
    biased = builder.fadd(powers, _FLOATS([2.0**MANTISSA_BITS + EXPONENT_BIAS] * LANES))
    bits = builder.shl(builder.bitcast(biased, _INTS), _INTS([MANTISSA_BITS] * LANES))
    return builder.fmul(values, builder.bitcast(bits, _FLOATS))


def _of_each_lane(name: str) -> Any:
    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return _call(builder, f"llvm.{name}.v{LANES}f32", _FLOATS, *arguments)

    return intrinsic(lambda _, values: (_VECTOR(_VECTOR), generate))


floor = _of_each_lane("floor")
sqrt = _of_each_lane("sqrt")


@intrinsic
def sum_of(_: Any, values: Any) -> Any:
    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        sums = arguments[0]
        for distance in (8, 4, 2, 1):
            partners = builder.shuffle_vector(sums, sums, _INTS([lane ^ distance for lane in range(LANES)]))
            sums = builder.fadd(sums, partners)
        return builder.extract_element(sums, _INT(0))

    return types.float32(_VECTOR), generate


@intrinsic
def lane_numbers(_: Any) -> Any:
    return _VECTOR(), lambda *_: _FLOATS(list(map(float, range(LANES))))


@intrinsic
def full(_: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _as_vector(context, builder, arguments[0], value)

    return _VECTOR(value), generate


def _place(context: Any, builder: Any, array_type: Any, array: Any, row: Any, column: Any) -> Any:
    assert array_type.dtype == types.float32 and array_type.layout == "C"
    matrix = context.make_array(array_type)(context, builder, array)
    first = cgutils.get_item_pointer(context, builder, array_type, matrix, [row, column])
    return builder.bitcast(first, _FLOATS.as_pointer())


def _first_lanes(builder: Any, count: Any) -> Any:
    return builder.icmp_signed("<", _INTS(list(range(LANES))), _repeated(builder, count))


@intrinsic
def load_some(_: Any, matrix: Any, row: Any, column: Any, count: Any) -> Any:
    """Returns up to `count` values of a contiguous fp32 matrix from that place on, and zeros after them."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        place = _place(context, builder, matrix, *arguments[:3])
        lanes = _first_lanes(builder, arguments[3])
        return _call(builder, f"llvm.masked.load.v{LANES}f32.p0", _FLOATS, place, _ALIGNMENT, lanes, _FLOATS(None))

    return _VECTOR(matrix, types.intp, types.intp, types.int32), generate


@intrinsic
def store_some(_: Any, matrix: Any, row: Any, column: Any, count: Any, values: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        place = _place(context, builder, matrix, *arguments[:3])
        lanes = _first_lanes(builder, arguments[3])
        _call(builder, f"llvm.masked.store.v{LANES}f32.p0", ir.VoidType(), arguments[4], place, _ALIGNMENT, lanes)

    return types.void(matrix, types.intp, types.intp, types.int32, _VECTOR), generate


@intrinsic
def pairs_at(_: Any, matrix: Any, places: Any) -> Any:
    """Returns the values at those whole-numbered places of the flattened matrix, and the values that follow them."""

    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        zero = context.get_constant(types.intp, 0)
        start = builder.bitcast(_place(context, builder, matrix, arguments[0], zero, zero), ir.FloatType().as_pointer())
        indices = builder.fptoui(arguments[1], _INTS)
        words = ir.VectorType(_WORD, LANES)(ir.Undefined)  # one load fetches both values
        for lane in map(_INT, range(LANES)):
            place = builder.gep(start, [builder.zext(builder.extract_element(indices, lane), _WORD)])
            word = builder.load(builder.bitcast(place, _WORD.as_pointer()), align=_ALIGNMENT.constant)
            words = builder.insert_element(words, word, lane)
        both = builder.bitcast(words, ir.VectorType(ir.FloatType(), 2 * LANES))
        halves = [builder.shuffle_vector(both, both, _INTS(list(range(first, 2 * LANES, 2)))) for first in (0, 1)]
        return cgutils.pack_array(builder, halves)

    return types.UniTuple(_VECTOR, 2)(matrix, _VECTOR), generate


@intrinsic
def prefetch(_: Any, matrix: Any, row: Any, column: Any) -> Any:
    """Starts to bring that place into the cache. It may lie beyond the matrix."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        place = _place(context, builder, matrix, *arguments)
        _call(builder, "llvm.prefetch.p0", ir.VoidType(), place, *_READ_DATA_SOON)

    return types.void(matrix, types.intp, types.intp), generate


@compiled(inline="always")
def load(matrix: Any, row: int, column: int) -> Vector:
    return load_some(matrix, row, column, LANES)


@compiled(inline="always")
def store(matrix: Any, row: int, column: int, values: Vector) -> None:
    store_some(matrix, row, column, LANES, values)


@compiled(forceinline=True)
def exp(x: Vector) -> Vector:
    """For values up to 0. What a power of two leaves over is small enough for seven terms of Taylor's series."""
    x = at_least(x, MIN_EXPONENT)
    powers = floor(x * (1 / math.log(2)) + 0.5)
    rest = x - powers * math.log(2)
    series = 1 + rest * (1 + rest * (1 / 2 + rest * (1 / 6 + rest * (1 / 24 + rest * (1 / 120 + rest * (1 / 720))))))
    return _times_two_to(series, powers)

"""A vector of floats for numba, which LLVM maps onto the registers of whichever CPU it runs on.

Numba's own vectoriser handles neither `exp` and `log` nor a register-blocked matrix product. Vectors take
`+ - * /` with each other and with numbers. Memory is reached through unchecked pointers from `address`.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import config, extending, types
from numba.core import cgutils, codegen
from numba.extending import lower_builtin, models, register_model, type_callable

from ._jit import inline

# The CPU that numba compiles for, which needn't be this one. Cached code is filed under the same features.
_CHOSEN_FEATURES = config.CPU_FEATURES  # type: ignore[attr-defined]
_FEATURES = codegen.get_host_cpu_features() if _CHOSEN_FEATURES is None else _CHOSEN_FEATURES

WIDTH = 32 if "+avx512f" in _FEATURES.split(",") else 16
"""Lanes in a vector: at least two registers, so that four vectors hide the latency of a multiply-add."""

intrinsic: Callable[..., Any] = extending.intrinsic

Vector = Any
Pointer = Any

_INT = ir.IntType(32)
_FLOATS = ir.VectorType(ir.FloatType(), WIDTH)
_INTS = ir.VectorType(_INT, WIDTH)


class _VectorType(types.Type):
    pass


_vector = _VectorType("Vector")
register_model(_VectorType)(lambda manager, kind: models.PrimitiveModel(manager, kind, _FLOATS))


def _repeat(builder: Any, scalar: Any) -> Any:
    blank = ir.Constant(ir.VectorType(scalar.type, WIDTH), ir.Undefined)
    return builder.shuffle_vector(builder.insert_element(blank, scalar, _INT(0)), blank, _INTS(None))


def _as_vectors(context: Any, builder: Any, signature: Any, values: Any) -> list[Any]:
    return [
        value if kind == _vector else _repeat(builder, context.cast(builder, value, kind, types.float32))
        for kind, value in zip(signature.args, values, strict=True)
    ]


def _call(builder: Any, name: str, returns: Any, *values: Any, **options: Any) -> Any:
    kind = ir.FunctionType(returns, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), values, **options)


def _lanewise(emit: Callable[..., Any], name: Any = None, returns: Any = _vector) -> Any:
    """Let compiled code call `name`, by default `emit` itself, on vectors and numbers."""
    n_operands = emit.__code__.co_argcount - 1

    def result(*kinds: Any) -> Any:
        return returns if name is None or _vector in kinds else None

    # Numba reads the number of operands from the signature.
    typers: dict[int, Any] = {
        1: lambda a: result(a),
        2: lambda a, b: result(a, b),
        4: lambda a, b, c, d: result(a, b, c, d),
    }
    type_callable(name or emit)(lambda _: typers[n_operands])

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return emit(builder, *_as_vectors(context, builder, signature, values))

    if name is None:
        lower_builtin(emit, *[types.Any] * n_operands)(lower)
    else:
        for kinds in [(_VectorType, _VectorType), (_VectorType, types.Number), (types.Number, _VectorType)]:
            lower_builtin(name, *kinds)(lower)
    return emit


# "contract" fuses a product into a sum. Nothing is reordered, which `log1p` relies on.
for _names, _emit in {
    (operator.add, operator.iadd): lambda builder, a, b: builder.fadd(a, b, flags=["contract"]),
    (operator.sub, operator.isub): lambda builder, a, b: builder.fsub(a, b, flags=["contract"]),
    (operator.mul, operator.imul): lambda builder, a, b: builder.fmul(a, b, flags=["contract"]),
    (operator.truediv,): lambda builder, a, b: builder.fdiv(a, b),
}.items():
    for _name in _names:
        _lanewise(_emit, _name)

splat = _lanewise(lambda builder, number: number)
sqrt = _lanewise(lambda builder, x: _call(builder, f"llvm.sqrt.v{WIDTH}f32", _FLOATS, x))
where_less = _lanewise(
    lambda builder, a, b, yes, no: builder.select(builder.fcmp_ordered("<", a, b), yes, no)
)
total = _lanewise(
    lambda builder, x: _call(
        builder,
        f"llvm.vector.reduce.fadd.v{WIDTH}f32",
        ir.FloatType(),
        ir.FloatType()(0),
        x,
        fastmath=["reassoc"],
    ),
    returns=types.float32,
)
# A float's biased exponent, and the power of two that has a given one.
_exponent = _lanewise(
    lambda builder, x: builder.sitofp(builder.ashr(builder.bitcast(x, _INTS), _INTS([23] * WIDTH)), _FLOATS)
)
_from_exponent = _lanewise(
    lambda builder, n: builder.bitcast(builder.shl(builder.fptosi(n, _INTS), _INTS([23] * WIDTH)), _FLOATS)
)


@intrinsic
def lanes(_typing: Any) -> Any:
    """The vector 0, 1, 2, ..."""
    return _vector(), lambda *_: _FLOATS([float(lane) for lane in range(WIDTH)])


@intrinsic
def address(_typing: Any, array: Any) -> Any:
    """A pointer to the first element of a contiguous array, which the caller keeps alive."""

    def lower(context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        return context.make_array(array)(context, builder, values[0]).data

    return types.CPointer(array.dtype)(array), lower


def _at(builder: Any, pointer: Any, index: Any) -> Any:
    return builder.bitcast(builder.gep(pointer, [index]), _FLOATS.as_pointer())


@intrinsic
def load(_typing: Any, pointer: Any, _index: Any) -> Any:
    """The vector that starts at `pointer[index]`."""

    def lower(_context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        return builder.load(_at(builder, *values), align=4, typ=_FLOATS)

    return _vector(pointer, types.int64), lower


@intrinsic
def store(_typing: Any, pointer: Any, _index: Any, _value: Any) -> Any:
    """Write a vector from `pointer[index]` on."""

    def lower(_context: Any, builder: Any, _signature: Any, values: Any) -> None:
        builder.store(values[2], _at(builder, *values[:2]), align=4)

    return types.void(pointer, types.int64, _vector), lower


@intrinsic
def prefetch(_typing: Any, pointer: Any, _index: Any) -> Any:
    """Start fetching `pointer[index]` into the cache. It may lie beyond the array."""

    def lower(_context: Any, builder: Any, _signature: Any, values: Any) -> None:
        place = builder.bitcast(builder.gep(values[0], [values[1]]), ir.IntType(8).as_pointer())
        _call(builder, "llvm.prefetch.p0", ir.VoidType(), place, _INT(0), _INT(3), _INT(1))

    return types.void(pointer, types.int64), lower


def _lanes_before(builder: Any, index: Any, stop: Any) -> Any:
    remaining = builder.sub(stop, index)
    whole = remaining.type(WIDTH)
    remaining = builder.select(builder.icmp_signed("<", remaining, whole), remaining, whole)
    return builder.icmp_signed(
        "<", _INTS(list(range(WIDTH))), _repeat(builder, builder.trunc(remaining, _INT))
    )


@intrinsic
def load_before(_typing: Any, pointer: Any, _index: Any, _stop: Any) -> Any:
    """Like `load`, with zeros in place of `pointer[stop]` and beyond."""

    def lower(_context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        source, mask = _at(builder, *values[:2]), _lanes_before(builder, *values[1:])
        return _call(
            builder, f"llvm.masked.load.v{WIDTH}f32.p0", _FLOATS, source, _INT(4), mask, _FLOATS(None)
        )

    return _vector(pointer, types.int64, types.int64), lower


@intrinsic
def store_before(_typing: Any, pointer: Any, _index: Any, _stop: Any, _value: Any) -> Any:
    """Like `store`, leaving `pointer[stop]` and beyond alone."""

    def lower(_context: Any, builder: Any, _signature: Any, values: Any) -> None:
        target, mask = _at(builder, *values[:2]), _lanes_before(builder, *values[1:3])
        _call(builder, f"llvm.masked.store.v{WIDTH}f32.p0", ir.VoidType(), values[3], target, _INT(4), mask)

    return types.void(pointer, types.int64, types.int64, _vector), lower


@inline
def clip(x: Vector, low: float, high: float) -> Vector:
    """`x` held between two bounds; NaN stays NaN."""
    return where_less(x, low, low, where_less(high, x, high, x))


@inline
def exp(x: Vector) -> Vector:
    """The exponential, for `x` between -87 and 87."""
    # Adding 1.5 * 2**23 rounds to a whole number.
    n = (x * 1.4426950408889634 + 12582912.0) - 12582912.0
    r = (x - n * 0.693359375) + n * 2.1219444005469057e-4
    # A minimax fit, whose error of 1e-7 the Taylor series needs a further term for.
    series = 1 + r * (1 + r * (0.49999232 + r * (0.16667114 + r * (0.041890114 + r * 0.008312525))))
    return series * _from_exponent(n + 127)


@inline
def log(x: Vector) -> Vector:
    """The natural logarithm, for positive `x` in float32's normal range."""
    n = _exponent(x * 1.4142135623730951) - 127
    mantissa = x * _from_exponent(127 - n)
    s = (mantissa - 1) / (mantissa + 1)
    q = s * s
    return n * 0.6931471805599453 + s * (2 + q * (2 / 3 + q * (2 / 5 + q * (2 / 7 + q * (2 / 9)))))


@inline
def log1p(x: Vector) -> Vector:
    """`log(1 + x)`, accurate for small `x` too."""
    rounded = 1 + x
    return log(rounded) + (x - (rounded - 1)) / rounded


@inline
def product(
    a: Pointer, first: int, row: int, step: int, b: Pointer, b_first: int, b_step: int, n: int
) -> tuple[Vector, Vector, Vector, Vector]:
    """Four rows of a matrix product: row `i` sums `a[first + i * row + j * step]` times `b`'s `j`th vector."""
    c0 = c1 = c2 = c3 = splat(0)
    for j in range(n):
        vector = load(b, b_first + j * b_step)
        at = first + j * step
        c0 += a[at] * vector
        c1 += a[at + row] * vector
        c2 += a[at + 2 * row] * vector
        c3 += a[at + 3 * row] * vector
    return c0, c1, c2, c3


@inline
def dot_by_lane(a: Pointer, b: Pointer, n: int, a_first: int = 0, b_first: int = 0) -> Vector:
    """The sum of the products of two rows of vectors, each of `n` floats."""
    result = splat(0)
    for at in range(0, n, WIDTH):
        result += load(a, a_first + at) * load(b, b_first + at)
    return result


@inline
def accumulate(pointer: Pointer, index: int, value: Vector) -> None:
    """Add a vector to the one at `pointer[index]`."""
    store(pointer, index, load(pointer, index) + value)


def round_up(n: int, multiple: int = WIDTH) -> int:
    """The padded length that holds `n` items."""
    return -(-n // multiple) * multiple

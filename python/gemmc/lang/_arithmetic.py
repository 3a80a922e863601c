"""Literals, conversions, and operations on each element.

Floats are computed in f32 and integers in at least 32 bits, whatever they are stored as.
"""

from __future__ import annotations

import hashlib
import math
import numbers
import struct
from collections.abc import Hashable, Sequence
from typing import Any

from . import _axes, _limits, _padding, _shapes, _trace
from ._dtypes import DType, boolean, e8m0, f32, i8, i32, i64, u8
from ._sizes import resolve
from ._tile import Shape, Tile, emit, type_text

Number = int | float

# The operation for floats and for integers.
_BINARY = {
    "+": ("addf", "addi"),
    "-": ("subf", "subi"),
    "*": ("mulf", "muli"),
    "/": ("divf", None),
    "//": (None, "floordivsi"),
    "cdiv": (None, "ceildivsi"),
    "%": (None, "remsi"),
    "&": (None, "andi"),
    "|": (None, "ori"),
    "^": (None, "xori"),
    "<<": (None, "shli"),
    ">>": (None, "shrsi"),
    "maximum": ("maximumf", "maxsi"),
    "minimum": ("minimumf", "minsi"),
}


def number_or_tile(value: Any) -> Number | Tile:
    value = resolve(value)
    if isinstance(value, Tile):
        tile = value._read()
        if tile._in_flight:
            raise _trace.error(
                "this tile is read while its MMA is still running; pass it to `dot_await` first "
                "(ptxas would run every wgmma of the kernel one at a time: C7514)",
                (tile._made, "the MMA starts here"),
            )
        return tile
    if isinstance(value, bool):
        return value
    if isinstance(value, numbers.Integral):
        return int(value)
    if isinstance(value, numbers.Real):
        return float(value)
    advice = getattr(value, "_as_operand", "")
    raise _trace.error(f"expected a tile or a number, not {value!r}{advice and '; ' + advice}")


def operand(value: Any) -> Tile:
    value = number_or_tile(value)
    return value if isinstance(value, Tile) else literal(value, _dtype_of(value))


def integer(value: Any, what: str) -> Any:
    """An int, or an i32 scalar."""
    value = _shapes.scalar_if_single(number_or_tile(value))
    if isinstance(value, Tile) and value.dtype is i32 and not value.shape:
        return value
    if isinstance(value, int) and -(2**31) <= value < 2**31:
        return int(value)
    raise _trace.error(f"{what} must be a 32-bit integer, not {value!r}")


def multiple_of(value: Number | Tile) -> int:
    """A known factor of an integer; 0 for zero, which every number divides."""
    return value._multiple if isinstance(value, Tile) else abs(int(value))


def formula_of(value: Number | Tile) -> Hashable:
    return value._formula if isinstance(value, Tile) else value


def is_natural(value: Number | Tile) -> bool:
    """Whether an integer is known not to be negative. The author's sums are taken not to wrap."""
    return value._is_natural if isinstance(value, Tile) else value >= 0


def loops_of(*values: Number | Tile) -> frozenset[str]:
    return frozenset().union(*(value._loops for value in values if isinstance(value, Tile)))


def _dtype_of(value: Number | Tile) -> DType:
    if isinstance(value, Tile):
        return value.dtype
    return boolean if isinstance(value, bool) else i32 if isinstance(value, int) else f32


def _float_text(value: Number) -> str:
    try:
        packed = struct.pack(">f", value)
    except OverflowError:
        raise _trace.error(f"{value} does not fit in f32") from None
    return f"{struct.unpack('>f', packed)[0]:.8e}" if math.isfinite(value) else f"0x{packed.hex()}"


def literal(value: Number, dtype: DType, shape: Shape = ()) -> Tile:
    if dtype not in (f32, i32, i64, boolean):
        return convert(literal(value, f32 if dtype._is_float else i32, shape), dtype)
    if dtype is f32:
        text = _float_text(value)
    elif dtype is boolean:
        text = "true" if value else "false"
    elif isinstance(value, int) and -(2 ** (dtype._bits - 1)) <= value < 2 ** (dtype._bits - 1):
        text = str(int(value))
    else:
        raise _trace.error(f"{value} does not fit in {dtype}")
    if shape:
        text = f"dense<{text}> : {type_text(dtype, shape)}"
    elif dtype is not boolean:
        text = f"{text} : {dtype._mlir}"
    tile = Tile(_trace.current().constant(text), dtype, shape)
    if not shape:
        tile._formula, tile._is_natural = value, value >= 0
        tile._multiple = 1 if dtype._is_float else multiple_of(value)
    return tile


def convert(tile: Tile, dtype: DType) -> Tile:
    source = tile.dtype
    if source is dtype:
        return tile
    if dtype is e8m0:
        raise _trace.error("e8m0 can be read, but nothing converts to it")
    if dtype._is_packed:
        raise _trace.error(f"{dtype} can be read through `packed`, but nothing converts to it")
    if source._is_packed:
        return convert(retyped(tile, f32 if source._is_float else i32), dtype)
    if dtype is boolean:
        return compare("ne", tile, 0)
    if u8 in (source, dtype) and i32 not in (source, dtype):
        return convert(convert(tile, i32), dtype)
    if (source._is_float or dtype._is_float) and f32 not in (source, dtype):
        return convert(convert(tile, f32), dtype)
    if {source, dtype} == {f32, i8}:
        return convert(convert(tile, i32), dtype)
    if source._is_float:
        name = "fptosi" if not dtype._is_float else "extf" if dtype is f32 else "truncf"
    elif source in (boolean, u8):
        name = "uitofp" if dtype._is_float else "extui"
    else:
        name = "sitofp" if dtype._is_float else "extsi" if dtype._bits > source._bits else "trunci"
    text = f"arith.{name} {tile._ssa} : {tile._type} to {type_text(dtype, tile.shape)}"
    # e8m0 has no zero.
    edges = _padding.computed(tile._edges) if source is e8m0 else tile._edges
    result = emit(text, dtype, tile.shape, tile._axes, edges)
    result._loops = tile._loops
    # Only a narrower integer can change sign, and one that is clamped first does not.
    result._is_natural = tile._is_natural and {source, dtype} == {i32, i64}
    return result


def retyped(tile: Tile, dtype: DType) -> Tile:
    """The same value under another dtype that the IR spells alike."""
    result = Tile(tile._ssa, dtype, tile.shape, tile._axes, tile._edges)
    result._loops = tile._loops
    return result


def bitcast(tile: Tile, dtype: DType) -> Tile:
    if dtype._bits != tile.dtype._bits or dtype._bits < 8:
        raise _trace.error(
            f"{tile!r} and {dtype} differ in width, or have less than a byte; to convert values, "
            "use `.to`, and to read 4-bit ones, `packed`"
        )
    if dtype._mlir == tile.dtype._mlir:
        return retyped(tile, dtype)
    text = f"arith.bitcast {tile._ssa} : {tile._type} to {type_text(dtype, tile.shape)}"
    result = emit(text, dtype, tile.shape, tile._axes, tile._edges)
    result._loops = tile._loops
    return result


def assignable(value: Any, dtype: DType, what: str) -> Number | Tile:
    """`value` converted for storing in `what`, unless that would drop its fraction."""
    value = number_or_tile(value)
    if _dtype_of(value)._is_float and not dtype._is_float:
        raise _trace.error(f"{what} holds {dtype}, not {value!r}; convert it with `.to`")
    return convert(value, dtype) if isinstance(value, Tile) else value


def common_dtype(values: Sequence[Number | Tile], *, keep_boolean: bool = False) -> DType:
    dtypes = [_dtype_of(value) for value in values]
    if any(dtype._is_float for dtype in dtypes):
        return f32
    if keep_boolean and all(dtype is boolean for dtype in dtypes):
        return boolean
    return i64 if i64 in dtypes else i32


def _uniform(values: Sequence[Number | Tile], dtypes: Sequence[DType]) -> list[Tile]:
    """Converts the values, and broadcasts them to one shape."""
    values = [
        convert(value, dtype) if isinstance(value, Tile) else value
        for value, dtype in zip(values, dtypes, strict=True)
    ]
    shape, axes = _shapes.common_shape([value for value in values if isinstance(value, Tile)])
    return [
        _shapes.broadcast(value, dtype, shape, axes)
        for value, dtype in zip(values, dtypes, strict=True)
    ]


def _elementwise(head: str, tiles: Sequence[Tile], dtype: DType, tail: str = "") -> Tile:
    first = tiles[0]
    names = ", ".join(tile._ssa for tile in tiles)
    axes = _shapes.common_shape(tiles)[1]
    edges = _limits.condensed(_padding.computed(edge for tile in tiles for edge in tile._edges))
    result = emit(f"{head} {names}{tail or ' : ' + first._type}", dtype, first.shape, axes, edges)
    result._loops = loops_of(*tiles)
    if all(tile._formula is not None for tile in tiles):
        # A digest, as comparing the trees themselves could take time exponential in their depth.
        formula = repr((head, *(tile._formula for tile in tiles)))
        result._formula = hashlib.blake2b(formula.encode(), digest_size=16).digest()
    return result


def apply(name: str, *values: Any, flags: str = "") -> Tile:
    """An operation whose operands and result are f32."""
    tiles = _uniform([number_or_tile(value) for value in values], [f32] * len(values))
    return _elementwise(name, tiles, f32, flags and f" {flags} : {tiles[0]._type}")


def binary(symbol: str, x: Any, y: Any) -> Tile:
    if symbol == "-" and isinstance(x, Tile) and isinstance(y, Tile):
        x._check_subtraction(y)
    x, y = number_or_tile(x), number_or_tile(y)
    for_floats, for_integers = _BINARY[symbol]
    dtype = common_dtype([x, y], keep_boolean=symbol in ("&", "|", "^"))
    if dtype is f32 or not for_integers:
        if not for_floats:
            raise _trace.error(f"`{symbol}` takes integers, not {x!r} and {y!r}")
        return apply(f"arith.{for_floats}", x, y)
    if symbol in ("//", "%", "cdiv") and isinstance(y, int) and y == 0:
        raise _trace.error("division by zero")
    if symbol in ("<<", ">>") and isinstance(y, int) and not 0 <= y < dtype._bits:
        raise _trace.error(f"{dtype} cannot be shifted by {y}")
    if symbol == "%":
        # As in Python, the remainder has the divisor's sign.
        result = binary("-", x, binary("*", binary("//", x, y), y))
        result._is_natural = is_natural(y)
        return result
    result = _elementwise(f"arith.{for_integers}", _uniform([x, y], [dtype, dtype]), dtype)
    if symbol == "+" and isinstance(x, Tile) and isinstance(y, Tile):
        result._axes = _axes.of_coordinates(x, y) or _axes.of_coordinates(y, x) or result._axes
    left, right = multiple_of(x), multiple_of(y)
    if symbol == "*":
        # A product this large wraps, and only its factors of 2 survive that.
        product = left * right
        result._multiple = product if product < 2**31 else math.gcd(product, 2**31)
    elif symbol in ("+", "-", "maximum", "minimum"):
        result._multiple = math.gcd(left, right)
    elif symbol in ("//", "cdiv") and isinstance(y, int) and left % right == 0:
        result._multiple = left // right
    if symbol in ("maximum", "&"):
        result._is_natural = is_natural(x) or is_natural(y)
    elif symbol in ("+", "*", "//", "cdiv", "minimum", ">>"):
        result._is_natural = is_natural(x) and is_natural(y)
    return result


def lesser(x: int | Tile, y: int | Tile) -> int | Tile:
    return min(x, y) if isinstance(x, int) and isinstance(y, int) else binary("minimum", x, y)


def greater(x: int | Tile, y: int | Tile) -> int | Tile:
    return max(x, y) if isinstance(x, int) and isinstance(y, int) else binary("maximum", x, y)


def compare(predicate: str, x: Any, y: Any) -> Tile:
    values = [number_or_tile(x), number_or_tile(y)]
    dtype = common_dtype(values)
    if dtype is f32:
        head = f"arith.cmpf {'u' if predicate == 'ne' else 'o'}{predicate},"
    else:
        head = f"arith.cmpi {'' if predicate in ('eq', 'ne') else 's'}{predicate},"
    return _elementwise(head, _uniform(values, [dtype, dtype]), boolean)


def condition(value: Any) -> Number | Tile:
    mask = number_or_tile(value)
    if _dtype_of(mask) is not boolean:
        raise _trace.error(f"a condition must be the result of a comparison, not {mask!r}")
    return mask


def where(mask: Any, x: Any, y: Any) -> Tile:
    """`x` where `mask` holds, and `y` elsewhere."""
    values = [number_or_tile(x), number_or_tile(y)]
    dtype = common_dtype(values, keep_boolean=True)
    tiles = _uniform([condition(mask), *values], [boolean, dtype, dtype])
    types = [tiles[0]._type, tiles[1]._type] if tiles[0].shape else [tiles[1]._type]
    result = _elementwise("arith.select", tiles, dtype, f" : {', '.join(types)}")
    result._is_natural = all(map(is_natural, values))
    return result


def negate(value: Any) -> Tile:
    tile = operand(value)
    return apply("arith.negf", tile) if tile.dtype._is_float else binary("-", 0, tile)


def absolute(value: Any) -> Tile:
    tile = operand(value)
    dtype = common_dtype([tile])
    return _elementwise("math.absf" if dtype is f32 else "math.absi", [convert(tile, dtype)], dtype)

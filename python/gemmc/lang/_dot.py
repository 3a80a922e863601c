"""Matrix products on the tensor cores."""

from __future__ import annotations

import math
from typing import Any

from . import _arithmetic, _axes, _limits, _padding, _shapes, _trace
from ._dtypes import DType, bf16, e2m1, e4m3, e5m2, e8m0, f16, f32, i4, i8, i32, u4, u8
from ._padding import Edge, Edges
from ._scaled import ScaledTile
from ._tile import Tile, deferred, emit, type_text

# Each wgmma sums over this much of K.
_DEPTH_BYTES = 32

# The types that tensor cores multiply, the fastest first, and the types that each holds exactly.
_NARROW = (e2m1, i4, u4, e4m3, e5m2, i8, u8)
_HOLDS = {
    i8: (i8, i4, u4),
    e4m3: (e4m3, e2m1, i4, u4),
    bf16: (bf16, *_NARROW),
    f16: (f16, *_NARROW),
    f32: (f32, bf16, f16, *_NARROW),
}
# For a type of scale, the 16-bit types that hold its product with any 4-bit value exactly.
_HOLDS_SCALED = {e8m0: (bf16,), e4m3: (bf16, f16)}


def _choose_dtypes(dtypes: tuple[DType, DType], tf32: Any) -> tuple[DType, DType]:
    """The types in which two operands are multiplied. Converting to them changes no value."""
    if not isinstance(tf32, bool):
        raise _trace.error(f"`tf32` must be True or False, not {tf32!r}")
    for common, held in _HOLDS.items():
        # The two FP8 types mix.
        left, right = (e5m2 if common is e4m3 and own is e5m2 else common for own in dtypes)
        if all(own in held or own is to for own, to in zip(dtypes, (left, right), strict=True)):
            if common is not f32 or tf32:
                return left, right
            advice = "convert with `.to`, or give `dot` `tf32=True` to keep 11 bits of each"
            break
    else:
        advice = "convert with `.to`"
    raise _trace.error(
        f"cannot multiply {dtypes[0]} by {dtypes[1]}: no 8-bit or 16-bit type of the tensor cores "
        f"holds both exactly; {advice}"
    )


def _is_finite(dtype: DType) -> bool:
    return dtype._is_packed or not dtype._is_float


def _end_alike(one: Edge, other: Edge) -> bool:
    """Whether two edges along K are of one block, or of blocks that share their stop."""
    if one.steps != other.steps or one.offset != other.offset:
        return False
    if isinstance(one.cut, _limits.Limit) or isinstance(other.cut, _limits.Limit):
        return one.cut is other.cut
    formula = _arithmetic.formula_of(one.cut.stop)
    return one.cut.stop is other.cut.stop or (
        formula is not None and formula == _arithmetic.formula_of(other.cut.stop)
    )


def _depth_edges(operand: Tile, other: Tile) -> Edges:
    """Where an operand ends along K, and where the other does, as zero times NaN is NaN."""
    own = [edge for edge in operand._edges if edge.steps[1]]
    borrowed = [
        edge
        for edge in other._edges
        if edge.steps[1] and not edge.steps[0] and not any(_end_alike(edge, mine) for mine in own)
    ]
    return (*own, *_padding.computed(borrowed))


class _Product:
    """The checked operands of a dot, each with K as its second dimension."""

    def __init__(self, x: Any, y: Any, tf32: bool) -> None:
        x, y = (v if isinstance(v, ScaledTile) else _arithmetic.operand(v) for v in (x, y))
        if len(x.shape) < 2 or len(y.shape) < 2:
            raise _trace.error(
                f"cannot multiply {x!r} by {y!r}: they must be M x K and K x N. An integer index "
                "drops its dimension; for blocks, write `work(blocks(M), ...)` and `steps(K, auto)`"
            )
        if len(x.shape) != 2 or len(y.shape) != 2 or x.shape[1] != y.shape[0]:
            raise _trace.error(
                f"cannot multiply {x!r} by {y!r}: they must be M x K and K x N, "
                "so weights of N x K need `.T`"
            )
        self.operands = [x, y.T]
        lhs, rhs = (v._values if isinstance(v, ScaledTile) else v for v in self.operands)
        dtypes = _choose_dtypes((lhs.dtype, rhs.dtype), tf32)
        if lhs._axes[1] and lhs._axes[1] is rhs._axes[0] and rhs._axes[1] is not lhs._axes[1]:
            raise _trace.error(
                "the block that the first operand sums over runs along the second's columns; "
                "weights of N x K need `.T`"
            )
        self.depth, self.unit = lhs.shape[1], _DEPTH_BYTES // dtypes[0].itemsize
        if self.depth % self.unit:
            raise _trace.error(
                f"the tile's K is {self.depth}, but the tensor cores take {dtypes[0]} in multiples "
                f"of {self.unit}; a block may reach past the tensor's end"
            )
        self.shape = (lhs.shape[0], rhs.shape[0])
        self.axes = (lhs._axes[0], rhs._axes[0])
        _axes.check_meeting(lhs._axes[1], rhs._axes[1])
        rows, columns = ([e for e in v._edges if e.steps[0] or e.is_whole] for v in (lhs, rhs))
        self.edges = _padding.computed(
            [*_padding.moved(rows, [0, None]), *_padding.moved(columns, [None, 0])]
        )
        self.depth_edges = _depth_edges(lhs, rhs), _depth_edges(rhs, lhs)
        # Padding that is sure to be finite needs no mask, if it meets the other operand's zeros.
        is_masked = not _is_finite(lhs.dtype) or _is_finite(rhs.dtype), not _is_finite(rhs.dtype)
        self.lhs, self.rhs = (self._matrix(side, dtypes[side], is_masked[side]) for side in (0, 1))
        self.is_scaled = any(isinstance(v, ScaledTile) for v in self.operands)
        self.sum_dtype = i32 if dtypes[0] is i8 and not self.is_scaled else f32

    def _matrix(self, side: int, dtype: DType, is_masked: bool) -> Tile:
        """One operand in `dtype`. Where that can hold its scales too, it is no longer scaled."""
        tile, edges = self.operands[side], self.depth_edges[side]
        if isinstance(source := tile, ScaledTile):
            tile = source._centred()
            if source._values.dtype._is_packed and dtype in _HOLDS_SCALED.get(
                source._scale_dtype, ()
            ):
                tile = self.operands[side] = tile * source._scales(1, edges)
            if source._has_zeros:
                edges = _padding.computed(edges)
        masked = [edge for edge in edges if not edge.zero and (is_masked or edge.steps[0])]
        return _shapes.fill_padding(tile.to(dtype), masked, 0)

    def scales(self) -> list[Tile]:
        pieces = [v._piece() if isinstance(v, ScaledTile) else self.depth for v in self.operands]
        finest = math.gcd(*pieces)
        if finest % self.unit:
            raise _trace.error(
                f"scales may change every {finest} elements along K, but the tensor cores sum "
                f"{self.unit} at a time; blocks, starts and offsets must be multiples of that "
                f"(write a run-time one as `count * {self.unit}`)"
            )
        if max(pieces) % min(pieces):
            pieces = [finest, finest]
        return [
            v._scales(piece, edges)
            if isinstance(v, ScaledTile)
            else _arithmetic.literal(1.0, f32, (v.shape[0], 1))
            for v, piece, edges in zip(self.operands, pieces, self.depth_edges, strict=True)
        ]

    def accumulator(self, value: Any) -> Tile:
        converted = _arithmetic.assignable(value, self.sum_dtype, "an accumulator")
        return _shapes.broadcast(converted, self.sum_dtype, self.shape, self.axes)

    def result(self, text: str, acc: Tile | None) -> Tile:
        edges = _padding.computed([*self.edges, *(() if acc is None else acc._edges)])
        return emit(text, self.sum_dtype, self.shape, self.axes, edges)


def dot(x: Any, y: Any, acc: Any = None, *, fast_accum: bool = False, tf32: bool = False) -> Tile:
    """Multiplies M × K by K × N on the tensor cores, and adds `acc` if given. Also `x @ y`.

    Either operand may be a scaled tile. K spans a multiple of 32 bytes. `acc += dot(x, y)` on a
    variable accumulates on the tensor cores, as `acc=` does. In FP8, their sums keep fewer bits
    than f32.

    The product is taken in the first of these types that holds both operands exactly, so converting
    never rounds. The sum is f32 unless stated.

    | Multiplied as | Operands |
    |---|---|
    | INT8 | i8, i4, u4. With no scales the sum is i32, and wraps. |
    | FP8 | e4m3, e5m2, 4 bits |
    | BF16 or FP16 | That type, 8 bits, 4 bits |
    | TF32, only with `tf32=True` | f32, and any of the others |

    Args:
        x: The M × K tile.
        y: The K × N tile.
        acc: What the product is added to. For an i32 sum, use `accumulator(m, n, dtype=i32)`.
        fast_accum: Leave the whole sum of scaled operands on the tensor cores, and apply the scales
            once, after the loop. In FP8 that is faster and less exact. The scales must not change
            along K.
        tf32: Admit operands that only f32 holds. The tensor cores ignore their low 13 bits.
    """
    if not isinstance(fast_accum, bool):
        raise _trace.error(f"`fast_accum` must be True or False, not {fast_accum!r}")
    product = _Product(x, y, tf32)
    lhs, rhs = product.lhs, product.rhs
    if product.is_scaled:
        if fast_accum and lhs.dtype is i8:
            raise _trace.error("`fast_accum` is for floats; scale a dot of integers after its loop")
        left, right = product.scales()
        head = "tile.scaled_dot" + " fast_accum" * fast_accum
        head += f" {lhs._ssa} by {left._ssa}, {rhs._ssa} by {right._ssa}"
        types = f"{lhs._type} by {left._type}, {rhs._type} by {right._type}"
    else:
        head, types = f"tile.dot {lhs._ssa}, {rhs._ssa}", f"{lhs._type}, {rhs._type}"

    def add_to(start: Tile) -> Tile:
        _axes.check_all_meet(start._axes, product.axes)
        return product.result(f"{head}, {start._ssa} : {types} -> {start._type}", start)

    if acc is not None:
        return add_to(product.accumulator(acc))
    result = deferred(add_to(product.accumulator(0)))
    result._add_to = add_to
    return result


def dot_start(x: Any, y: Any, acc: Any = None, *, tf32: bool = False) -> Tile:
    """Starts `dot(x, y, acc)` on tiles with no scales, and does not wait for it.

    The result is *in flight*, and goes exactly once to `dot_await`, or to another `dot_start` as
    its `acc`. A `var` can carry it round a loop, if its operands are loaded outside that loop, or
    if each MMA that the variable holds has two loads of its own, of the same shapes. An MMA that is
    carried to the next iteration forgets the padding of the iteration that started it.
    """
    product = _Product(x, y, tf32)
    if isinstance(x, ScaledTile) or isinstance(y, ScaledTile):
        raise _trace.error("`dot_start` takes plain tiles; apply the scales after `dot_await`")
    tiles = [product.lhs, product.rhs]
    start = None
    if acc is not None:
        in_flight = isinstance(acc, Tile) and acc._in_flight
        start = acc._read() if in_flight else product.accumulator(acc)
        tiles.append(start)
    names, types = ", ".join(t._ssa for t in tiles), ", ".join(t._type for t in tiles)
    flight = f"!tile.in_flight<{type_text(product.sum_dtype, product.shape)}>"
    result = product.result(f"tile.dot_start {names} : {types} -> {flight}", start)
    result._in_flight = True
    return result


def dot_await(mma: Tile) -> Tile:
    """Waits for a `dot_start`, and returns its tile."""
    if not isinstance(mma, Tile) or not mma._in_flight:
        raise _trace.error(f"`dot_await` takes the result of `dot_start`, not {mma!r}")
    mma = mma._read()
    text = f"tile.dot_await {mma._ssa} : {type_text(mma.dtype, mma.shape)}"
    return emit(text, mma.dtype, mma.shape, mma._axes, mma._edges)

"""Matrix products on the tensor cores."""

from __future__ import annotations

import math
from typing import Any

from . import _arithmetic, _axes, _limits, _padding, _shapes, _trace
from ._dtypes import bf16, e4m3, e5m2, f16, f32
from ._padding import Edge, Edges
from ._tile import Tile, deferred, emit, type_text
from ._views import ScaledTile

# Each wgmma sums over this much of K.
_DEPTH_BYTES = 32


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

    def __init__(self, x: Any, y: Any) -> None:
        x, y = (v if isinstance(v, ScaledTile) else _arithmetic.operand(v) for v in (x, y))
        if len(x.shape) != 2 or len(y.shape) != 2 or x.shape[1] != y.shape[0]:
            raise _trace.error(
                f"cannot multiply {x!r} by {y!r}: they must be M x K and K x N, "
                "so weights of N x K need `.T`"
            )
        self.operands = (x, y.T)
        lhs, rhs = (v._values if isinstance(v, ScaledTile) else v for v in self.operands)
        dtypes = {lhs.dtype, rhs.dtype}
        if not (dtypes <= {e4m3, e5m2} or dtypes in ({bf16}, {f16})):
            raise _trace.error(
                f"cannot multiply {lhs.dtype} by {rhs.dtype}: both must be FP8, both bf16 or "
                "both f16; convert with `.to`"
            )
        if lhs._axes[1] and lhs._axes[1] is rhs._axes[0] and rhs._axes[1] is not lhs._axes[1]:
            raise _trace.error(
                "the block that the first operand sums over runs along the second's columns; "
                "weights of N x K need `.T`"
            )
        self.depth, self.unit = lhs.shape[1], _DEPTH_BYTES // lhs.dtype.itemsize
        if self.depth % self.unit:
            raise _trace.error(
                f"the tile's K is {self.depth}, but the tensor cores take {lhs.dtype} in multiples "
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
        self.lhs, self.rhs = (
            _shapes.fill_padding(v, [edge for edge in edges if not edge.zero], 0.0)
            for v, edges in zip((lhs, rhs), self.depth_edges, strict=True)
        )
        self.is_scaled = any(isinstance(v, ScaledTile) for v in self.operands)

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
        converted = _arithmetic.assignable(value, f32, "an accumulator")
        return _shapes.broadcast(converted, f32, self.shape, self.axes)

    def result(self, text: str, acc: Tile | None) -> Tile:
        edges = _padding.computed([*self.edges, *(() if acc is None else acc._edges)])
        return emit(text, f32, self.shape, self.axes, edges)


def dot(x: Any, y: Any, acc: Any = None, *, fast_accum: bool = False) -> Tile:
    """`x @ y` in f32, plus `acc` if given. Either operand may be a scaled tile.

    `acc += dot(x, y)` on a variable accumulates on the tensor cores, as `acc=` does.

    With `fast_accum`, scaled operands do so too, and their scales are applied once, after the loop.
    The scales must not change along K. In FP8, such a sum keeps fewer bits than f32.
    """
    if not isinstance(fast_accum, bool):
        raise _trace.error(f"`fast_accum` must be True or False, not {fast_accum!r}")
    product = _Product(x, y)
    lhs, rhs = product.lhs, product.rhs
    if product.is_scaled:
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
    result = deferred(add_to(product.accumulator(0.0)))
    result._add_to = add_to
    return result


def dot_start(x: Any, y: Any, acc: Any = None) -> Tile:
    """Starts `dot(x, y, acc)` and does not wait for it. `acc` may itself be in flight.

    The result goes exactly once to `dot_await` or another `dot_start`, perhaps through a `var`.
    """
    product = _Product(x, y)
    if product.is_scaled:
        raise _trace.error("`dot_start` takes plain tiles; apply the scales after `dot_await`")
    tiles = [product.lhs, product.rhs]
    start = None
    if acc is not None:
        in_flight = isinstance(acc, Tile) and acc._in_flight
        start = acc._read() if in_flight else product.accumulator(acc)
        tiles.append(start)
    names, types = ", ".join(t._ssa for t in tiles), ", ".join(t._type for t in tiles)
    flight = f"!tile.in_flight<{type_text(f32, product.shape)}>"
    result = product.result(f"tile.dot_start {names} : {types} -> {flight}", start)
    result._in_flight = True
    return result


def dot_await(mma: Tile) -> Tile:
    """Waits for a `dot_start`, and returns its tile."""
    if not isinstance(mma, Tile) or not mma._in_flight:
        raise _trace.error(f"`dot_await` takes the result of `dot_start`, not {mma!r}")
    mma = mma._read()
    text = f"tile.dot_await {mma._ssa} : {type_text(f32, mma.shape)}"
    return emit(text, f32, mma.shape, mma._axes, mma._edges)

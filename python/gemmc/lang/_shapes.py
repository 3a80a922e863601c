"""Making tiles, rearranging them, and reducing them."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any

from . import _arithmetic, _axes, _limits, _padding, _trace
from ._dtypes import DType, as_dtype, f32, i32
from ._padding import Edge, Edges
from ._sizes import resolve
from ._tile import Axes, Shape, Tile, deferred, emit, type_text


def identity(combiner: str, dtype: DType) -> float:
    """The element that changes nothing under "sum", "max" or "min"."""
    if combiner == "sum":
        return 0.0 if dtype._is_float else 0
    least = -math.inf if dtype._is_float else -(1 << (dtype._bits - 1))
    return least if combiner == "max" else -1 - least


def static(value: Any, what: str) -> int:
    value = resolve(value)
    if isinstance(value, Tile) or not hasattr(value, "__index__"):
        raise _trace.error(f"{what} must be an integer known at compile time, not {value!r}")
    return operator.index(value)


def positive(value: Any, what: str) -> int:
    size = static(value, what)
    if not 0 < size <= 2**30:
        raise _trace.error(f"{what} must be from 1 to 2^30, not {size}")
    return size


def unpacked(values: Sequence[Any]) -> Sequence[Any]:
    """Lets a shape be given as one tuple or as several arguments."""
    return values[0] if len(values) == 1 and isinstance(values[0], tuple | list) else values


def full(shape: Any, value: Any, dtype: Any = None) -> Tile:
    """A tile of one value. Each entry of `shape` is a count or a block."""
    entries = unpacked([shape])
    axes = tuple(entry._axis() if hasattr(entry, "_axis") else None for entry in entries)
    if any(isinstance(entry, Tile) and entry._loops for entry in entries):
        raise _trace.error(
            "a tile's size must be a block, or an integer known at compile time; a loop gives "
            "blocks if it is written `work(blocks(M))` or `steps(K, size)`"
        )
    sizes = tuple(
        entry.size if axis else positive(entry, "a tile's size")
        for entry, axis in zip(entries, axes, strict=True)
    )
    edges = [edge for d, axis in enumerate(axes) if axis for edge in axis._edges(d, len(axes))]
    axes = tuple(axis or _axes.sized_by(entry) for entry, axis in zip(entries, axes, strict=True))
    element = _arithmetic.operand(value).dtype if dtype is None else as_dtype(dtype)
    tile = broadcast(_arithmetic.assignable(value, element, "the tile"), element, sizes, axes)
    return relabelled(tile, axes, _padding.computed([*tile._edges, *edges]))


def iota(size: Any) -> Tile:
    """The i32 tile 0, 1, ..., size - 1."""
    tile = _iota(positive(size, "the size of an iota"), 0, 1)
    tile._axes, tile._is_iota = (_axes.sized_by(size),), True
    return tile


def _iota(size: int, dim: int, rank: int) -> Tile:
    shape = tuple(size if d == dim else 1 for d in range(rank))
    return emit(f"tile.iota {dim} : {type_text(i32, shape)}", i32, shape)


def relabelled(tile: Tile, axes: Axes, edges: Edges) -> Tile:
    return Tile(tile._ssa, tile.dtype, tile.shape, axes, edges)


def _rearrange(head: str, tile: Tile, tail: str, shape: Shape, axes: Axes, edges: Edges) -> Tile:
    text = f"tile.{head} {tile._ssa}{tail} : {tile._type} -> {type_text(tile.dtype, shape)}"
    return emit(text, tile.dtype, shape, axes, edges)


def common_shape(tiles: Sequence[Tile]) -> tuple[Shape, Axes]:
    rank = max((len(tile.shape) for tile in tiles), default=0)
    shape = [1] * rank
    axes: list[Any] = [None] * rank
    for tile in sorted(tiles, key=lambda tile: -len(tile.shape)):
        positions = _axes.positions_among(tile, shape, tuple(axes), grows=True)
        for d, size, axis in zip(positions, tile.shape, tile._axes, strict=True):
            if axis is not axes[d]:
                _axes.check_meeting(axes[d], axis)
            if size != 1 and shape[d] not in (1, size):
                raise _trace.error(f"cannot broadcast {' with '.join(map(repr, tiles))}")
            if size > shape[d] or (size == shape[d] and not axes[d]):
                shape[d], axes[d] = size, axis
    return tuple(shape), tuple(axes)


def _with_dims(tile: Tile, sources: Sequence[int | None]) -> Tile:
    """Adds and drops dimensions of size 1. Dimension `d` is the tile's `sources[d]`, or is new."""
    if list(sources) == list(range(len(tile.shape))):
        return tile
    shape = tuple(1 if d is None else tile.shape[d] for d in sources)
    if not tile.shape:
        return broadcast(tile, tile.dtype, shape, ())
    axes = tuple(None if d is None else tile._axes[d] for d in sources)
    edges = _padding.moved(tile._edges, sources)
    if shape == tile.shape:
        return relabelled(tile, axes, edges)
    result = _rearrange("reshape", tile, "", shape, axes, edges)
    result._is_iota = tile._is_iota
    return result


def place(tile: Tile, positions: Sequence[int], rank: int) -> Tile:
    """Adds dimensions of size 1, so that the tile's own land at `positions`."""
    return _with_dims(tile, [positions.index(d) if d in positions else None for d in range(rank)])


def broadcast(value: float | Tile, dtype: DType, shape: Shape, axes: Axes) -> Tile:
    if not isinstance(value, Tile):
        return _arithmetic.literal(value, dtype, shape)
    if not value.shape and shape:
        return emit(f"tile.splat {value._ssa} : {type_text(dtype, shape)}", dtype, shape)
    if len(value.shape) <= len(shape):
        tile = place(value, _axes.positions_among(value, shape, axes, grows=False), len(shape))
        _axes.check_all_meet(tile._axes, axes)
        if tile.shape == shape:
            return tile
        if all(has in (1, needs) for has, needs in zip(tile.shape, shape, strict=True)):
            grown = [d for d, size in enumerate(shape) if size != tile.shape[d]]
            kept = tuple(None if d in grown else axis for d, axis in enumerate(tile._axes))
            edges = _padding.merged(edge.without(grown) for edge in tile._edges)
            return _rearrange("broadcast", tile, "", shape, kept, edges)
    if not shape and math.prod(value.shape) == 1:
        return item(value)
    advice = "" if shape else "; reduce it to one element, or make the variable a tile with `full`"
    raise _trace.error(f"cannot broadcast {value!r} to the shape {list(shape)}{advice}")


def item(tile: Tile) -> Tile:
    if not tile.shape:
        return tile
    if math.prod(tile.shape) != 1:
        raise _trace.error(
            f"only a tile of one element is a scalar; reduce or index {tile!r} first"
        )
    tile = fill_padding(tile, [edge for edge in tile._edges if not edge.zero], 0)
    return emit(f"tile.extract {tile._ssa} : {tile._type}", tile.dtype, ())


def scalar_if_single(value: Any) -> Any:
    """A tile of one element serves wherever only a scalar could."""
    return item(value) if isinstance(value, Tile) and math.prod(value.shape) == 1 else value


def reshape(tile: Tile, sizes: Sequence[Any]) -> Tile:
    named = [size._axis() if hasattr(size, "_axis") else None for size in sizes]
    asked = [
        axis.size if axis else static(size, "a tile's size")
        for size, axis in zip(sizes, named, strict=True)
    ]
    count, known = math.prod(tile.shape), math.prod(size for size in asked if size != -1)
    shape = tuple(count // max(known, 1) if size == -1 else size for size in asked)
    if shape != tile.shape:
        if not shape or min(shape) < 1 or math.prod(shape) != count or asked.count(-1) > 1:
            raise _trace.error(f"cannot reshape {tile!r} to {asked}")
        tile = _reshaped(tile, shape) if tile.shape else broadcast(tile, tile.dtype, shape, ())
    if not any(named):
        return tile
    axes = tuple(new or old for new, old in zip(named, tile._axes, strict=True))
    return relabelled(tile, axes, tile._edges)


def _reshaped(tile: Tile, shape: Shape) -> Tile:
    old = dict(zip(_padding.spans(tile.shape), tile._axes, strict=True))
    axes = tuple(old.get(span) for span in _padding.spans(shape))
    edges = _padding.reshaped(tile._edges, tile.shape, shape)
    return _rearrange("reshape", tile, "", shape, axes, edges)


def dimension(tile: Tile, axis: Any) -> int:
    rank = len(tile.shape)
    if hasattr(axis, "_axis"):
        if tile._axes.count(axis._axis()) != 1:
            raise _trace.error(f"{tile!r} does not run along this block once; give a dimension")
        return tile._axes.index(axis._axis())
    dim = static(axis, "an axis")
    if not -rank <= dim < rank:
        raise _trace.error(f"{tile!r} has no dimension {dim}")
    return dim % rank


def transpose(tile: Tile, order: Sequence[Any]) -> Tile:
    dims = [dimension(tile, axis) for axis in unpacked(order)]
    unchanged = list(range(len(tile.shape)))
    if sorted(dims) != unchanged:
        raise _trace.error(f"{dims} is not an order of the dimensions of {tile!r}")
    if dims == unchanged:
        return tile
    if dims == [1, 0] and tile._transposes is not None:
        return tile._transposes
    shape, axes = tuple(tile.shape[d] for d in dims), tuple(tile._axes[d] for d in dims)
    edges = _padding.moved(tile._edges, dims)
    result = deferred(_rearrange("transpose", tile, f" {dims}", shape, axes, edges))
    result._transposes = tile
    return result


def bounds(part: slice, size: int) -> tuple[int, int]:
    """The start and length of a static slice."""
    ends = [
        None if end is None else static(end, "a slice's end") for end in (part.start, part.stop)
    ]
    start, stop, _ = slice(*ends).indices(size)
    if part.step is not None and static(part.step, "a slice's step") != 1:
        raise _trace.error(
            "a slice must have a step of 1; for `x[:, ::2]`, reshape the tile and index it, as in "
            "`x.reshape(m, -1, 2)[:, :, 0]`"
        )
    if stop <= start:
        raise _trace.error("a slice must have at least one element")
    return start, stop - start


def without_ellipsis(key: Any, rank: int, what: str) -> list[Any]:
    """One index for each dimension, with the Nones between them."""
    parts = list(key) if isinstance(key, tuple) else [key]
    dots = [i for i, part in enumerate(parts) if part is Ellipsis]
    missing = rank - sum(part is not None and part is not Ellipsis for part in parts)
    if missing < 0 or len(dots) > 1:
        raise _trace.error(f"{what} has {rank} dimensions, but gets {rank - missing} indices")
    at = dots[0] if dots else len(parts)
    return [*parts[:at], *[slice(None)] * missing, *parts[at + 1 :]]


def index(tile: Tile, key: Any) -> Tile:
    sources: list[int | None] = []
    dim = 0
    for part in without_ellipsis(key, len(tile.shape), repr(tile)):
        if part is None:
            sources.append(None)
            continue
        whole = tile.shape[dim]
        if isinstance(part, slice):
            start, size = bounds(part, whole)
            sources.append(dim)
        else:
            start, size = static(part, "an index into a tile"), 1
            if not -whole <= start < whole:
                raise _trace.error(f"index {start} is outside dimension {dim} of {tile!r}")
            start %= whole
        if size != whole:
            edges = _padding.sliced(tile._edges, dim, start, size)
            tile = _rearrange(
                "slice", tile, f" dim {dim} at {start}", *_resized(tile, dim, size), edges
            )
        dim += 1
    return _with_dims(tile, sources or [None])


def _resized(tile: Tile, dim: int, size: int) -> tuple[Shape, Axes]:
    before, after = slice(dim), slice(dim + 1, None)
    return (
        (*tile.shape[before], size, *tile.shape[after]),
        (*tile._axes[before], None, *tile._axes[after]),
    )


def concat(tiles: Iterable[Any], axis: Any = 0) -> Tile:
    """Joins tiles of one dtype along the one dimension in which they may differ."""
    parts = [_arithmetic.operand(tile) for tile in tiles]
    if not parts:
        raise _trace.error("`concat` needs at least one tile")
    first = parts[0]
    dim = dimension(first, axis)
    if len({(p.dtype, len(p.shape), _resized(p, dim, 1)[0]) for p in parts}) != 1:
        raise _trace.error(
            f"`concat` needs tiles of one dtype that differ only along dimension {dim}, not {parts}"
        )
    shape, axes = _resized(first, dim, sum(part.shape[dim] for part in parts))
    for part in parts[1:]:
        _axes.check_all_meet(axes, _resized(part, dim, 1)[1])
    names, types = ", ".join(p._ssa for p in parts), ", ".join(p._type for p in parts)
    text = f"tile.concat {names} dim {dim} : {types} -> {type_text(first.dtype, shape)}"
    return emit(text, first.dtype, shape, axes, _padding.joined([p._edges for p in parts], dim))


def _real_elements(edges: Sequence[Edge], shape: Shape) -> Any:
    """A mask, which broadcasts to `shape`, of what is inside all the edges."""
    masks = []
    for edge in edges:
        terms = [
            _iota(shape[d], d, len(shape)) * step if step > 1 else _iota(shape[d], d, len(shape))
            for d, step in enumerate(edge.steps)
            if step
        ]
        count = _limits.real_count(edge)
        masks.append(sum(terms[1:], terms[0]) < count if terms else count > 0)
    return functools.reduce(operator.and_, masks)


def _filled(tile: Tile, edges: Sequence[Edge], value: Any) -> Tile:
    filled = _arithmetic.where(_real_elements(edges, tile.shape), tile, value)
    return _arithmetic.convert(filled, tile.dtype)


def fill_padding(tile: Tile, edges: Sequence[Edge], value: Any) -> Tile:
    """The tile with `value` beyond any of the edges."""
    for edge in edges:
        if edge.lost:
            error = _trace.error(
                "this tile may hold padding, whose place was lost in a `reshape` or `concat`; "
                "do this before that, or give the reduction a mask with `where=`",
                (edge.cut._made, "the padding comes from here"),
            )
            _limits.refuse_if_active(edge.cut, error)
    edges = [edge for edge in edges if not edge.lost]
    if certain := [edge for edge in edges if not _limits.is_dormant(edge.cut)]:
        tile = _filled(tile, certain, value)
    if dormant := [edge for edge in edges if _limits.is_dormant(edge.cut)]:
        switches = [e.cut.switch() for e in dormant if isinstance(e.cut, _limits.Limit)]
        switch, filled = functools.reduce(operator.or_, switches), _filled(tile, dormant, value)
        text = f"arith.select {switch._ssa}, {filled._ssa}, {tile._ssa} : {tile._type}"
        tile = emit(text, tile.dtype, tile.shape, tile._axes, filled._edges)
    return tile


def reduce(combiner: str, value: Tile, axis: Any, keepdims: bool, where: Any) -> Tile:
    tile = _arithmetic.operand(value)
    dtype = _arithmetic.common_dtype([tile])
    if dtype not in (f32, i32) or not tile.shape:
        raise _trace.error(f"`{combiner}` takes a tile of floats or i32, not {tile!r}")
    every = range(len(tile.shape)) if axis is None else unpacked([axis])
    dims = sorted({dimension(tile, entry) for entry in every}, reverse=True)
    neutral, shape = identity(combiner, dtype), tile.shape
    tile = _arithmetic.convert(tile, dtype)
    if where is not None:
        tile = _arithmetic.where(where, tile, neutral)
        if tile.shape != shape:
            raise _trace.error(f"`where` must broadcast to the tile's shape, {list(shape)}")
    crossed = [
        edge
        for edge in tile._edges
        if (edge.is_whole or any(edge.steps[d] for d in dims))
        and not (edge.zero and combiner == "sum")
        and not (edge.lost and where is not None)
    ]
    tile = fill_padding(tile, crossed, neutral)
    edges = _padding.reduced(tile._edges, dims)
    for dim in dims:
        tile = _rearrange("reduce", tile, f" {combiner} dim {dim}", *_resized(tile, dim, 1), edges)
    if keepdims:
        return tile
    kept: list[int | None] = [d for d in range(len(shape)) if d not in dims]
    return _with_dims(tile, kept or [None])

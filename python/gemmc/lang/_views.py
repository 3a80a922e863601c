"""Tensor arguments: loading and storing tiles."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NoReturn

from . import _arithmetic, _axes, _padding, _shapes, _trace
from ._blocks import Block, span
from ._dtypes import DType, i32
from ._padding import Edges
from ._tile import NotATile, Shape, Tile, emit, type_text


class View(NotATile):
    """A tensor argument. Indexing it loads a tile, and assigning to an index stores one.

    A load outside the tensor gives zero, and a store outside it is dropped. A store broadcasts and
    converts its value, but not from a float to an integer. Each index is one of these:

    - A block, or a slice of a static dimension, gives the tile one dimension.
    - An integer or i32 scalar gives it none. With only these, a load gives a scalar. Only a
      negative Python integer counts from the end.
    - An i32 tile gathers or scatters, and gives its own dimensions. Several broadcast together, and
      stand where the first does. A matrix whose rows are gathered, as in `x[rows[m], k]`, reaches a
      dot by `cp.async`, with its scales.

    `out[m, n] = out[m, n] + x` on an f32 tensor loads nothing where TMA can store the tile: it is
    added in L2, which flushes subnormal values to zero. A schedule with
    `transfers={"out": "staged"}` keeps the load.

    Attributes:
        dtype: The type of its elements.
        shape: A Python integer for each static size, and an i32 scalar for each dynamic one.
    """

    __module__ = "gemmc"
    _as_operand = "index a tensor to load a tile of it"

    def __init__(self, name: str, ssa: str, memref: str, dtype: DType, constant: bool) -> None:
        self.dtype = dtype
        self.shape: tuple[Any, ...] = ()
        self._declared: tuple[str, ...] = ()
        """Each size as the annotation spells it."""
        self._name = name
        self._ssa = ssa
        self._memref = memref
        self._constant = constant
        self._scope = _trace.current().root

    def __repr__(self) -> str:
        return f"the tensor `{self._name}`"

    def __iter__(self) -> NoReturn:
        raise _trace.error("a tensor cannot be iterated over; index it inside `steps`")

    def __getitem__(self, key: Any) -> Tile:
        return self._read(_Access(self, key))

    def _read(self, access: _Access) -> Tile:
        return access.load()

    def __setitem__(self, key: Any, value: Any) -> None:
        self._write(key, value)

    def _write(self, key: Any, value: Any, combiner: str | None = None) -> None:
        """A store or, with a `combiner`, an atomic."""
        if self._constant:
            raise _trace.error(f"`{self._name}` is declared constant, so it cannot be written")
        if not any(scope.kind == "work loop" for scope in _trace.current().scopes):
            what = "an atomic" if combiner else "a store"
            raise _trace.error(f"{what} must be inside the `work` loop")
        _Access(self, key).store(value, combiner)
        _trace.current().written.setdefault(self._ssa, (self._name, _trace.here()))

    def _prefer_columns(self) -> None:
        """Only a scratch tensor, whose layout is still open, can heed this."""

    def _address(self, indices: Sequence[Any], along: Sequence[int], rank: int) -> str:
        _trace.check_visible(self._scope, repr(self), self._scope.location)
        tiles = [_arithmetic.operand(index) for index in indices]
        names = ", ".join(f"{t._ssa} : {t._type}" if t.shape else t._ssa for t in tiles)
        usual = [max(d - len(along) + rank, -1) for d in range(len(along))]
        return f"{self._ssa}[{names}]" + ("" if list(along) == usual else f" along {list(along)}")

    def _load(
        self, indices: Sequence[Any], along: Sequence[int], shape: Shape, block: Sequence[int] = ()
    ) -> Tile:
        address = self._address(indices, along, len(shape))
        if any(size != 1 for size in block):
            address += f" block {list(block)}"
        text = f"tile.load {address} : {self._memref} -> {type_text(self.dtype, shape)}"
        return emit(text, self.dtype, shape)


class _Access:
    """An index into a view. Each block gives the tile a dimension.

    Index tiles broadcast together, and their dimensions stand where the first of them does.
    """

    def __init__(self, view: View, key: Any) -> None:
        self.view = view
        parts = _shapes.without_ellipsis(key, len(view.shape), f"`{view._name}`")
        self.parts = [self._checked(part, dim) for dim, part in enumerate(parts)]
        _axes.check_named_sizes(view._name, view._declared, parts)
        tiles = [part for part in self.parts if isinstance(part, Tile) and part.shape]
        gathered, gathered_axes = _shapes.common_shape(tiles)
        shape: list[int] = []
        axes: list[Block | None] = []
        self.along = [-1] * len(parts)
        first = None
        for dim, part in enumerate(self.parts):
            if isinstance(part, Block):
                self.along[dim] = len(shape)
                shape.append(part.size)
                axes.append(part._axis())
            elif tiles and part is tiles[0] and first is None:
                first = len(shape)
                shape += gathered
                axes += gathered_axes
        self.shape, self.axes = tuple(shape), tuple(axes)
        for dim, part in enumerate(self.parts):
            if first is not None and isinstance(part, Tile) and part.shape:
                found = _axes.positions_among(part, gathered, gathered_axes, grows=False)
                self.parts[dim] = _shapes.place(part, [first + d for d in found], len(shape))

    def _checked(self, part: Any, dim: int) -> Any:
        name = self.view._name
        if part is None:
            raise _trace.error(f"add a dimension to the tile after loading it from `{name}`")
        extent = self.view.shape[dim]
        if isinstance(part, Block):
            return part
        if isinstance(part, slice):
            if not isinstance(extent, int) or any(
                isinstance(end, Tile) for end in (part.start, part.stop)
            ):
                raise _trace.error(
                    f"a slice of dimension {dim} of `{name}` has no static size; "
                    "index it with a block, or with `span(start, size)`"
                )
            return span(*_shapes.bounds(part, extent))
        index = _arithmetic.number_or_tile(part)
        if isinstance(index, Tile) and index.dtype is i32:
            return index
        if isinstance(index, Tile | float | bool):
            advice = "; convert it with `.to(g.i32)`" if isinstance(index, Tile) else ""
            raise _trace.error(
                f"an index into `{name}` must be a block or i32, not {index!r}{advice}"
            )
        if isinstance(extent, int) and not -extent <= index < extent:
            raise _trace.error(f"index {index} is outside dimension {dim} of `{name}`")
        return extent + index if index < 0 else index

    def _edges(self) -> Edges:
        edges: list[_padding.Edge] = []
        for part, dim, extent in zip(self.parts, self.along, self.view.shape, strict=True):
            if isinstance(part, Block):
                edges += part._edges(dim, len(self.shape), zero=part._is_clipped_by(extent))
            elif isinstance(part, Tile):
                edges += _padding.computed(part._edges)
        return _padding.merged(edges)

    def load(self) -> Tile:
        starts = [part.start if isinstance(part, Block) else part for part in self.parts]
        tile = self.view._load(starts, self.along, self.shape)
        tile._axes, tile._edges = self.axes, self._edges()
        if not tile.shape:
            tile._loops = _arithmetic.loops_of(*starts)
        return tile

    def store(self, value: Any, combiner: str | None) -> None:
        view, rank = self.view, len(self.shape)
        converted = _arithmetic.assignable(value, view.dtype, f"`{view._name}`")
        if isinstance(converted, Tile) and math.prod(converted.shape[: -rank or None]) == 1:
            # As in NumPy, leading dimensions of size 1 are dropped.
            kept = converted.shape[-rank:] if rank else converted.shape[-1:]
            converted = _shapes.reshape(converted, kept)
        tile = _shapes.broadcast(converted, view.dtype, self.shape or (1,), self.axes or (None,))
        if combiner:
            # The indices drop their own padding. Any other must change nothing.
            dropped = {edge._replace(zero=False) for edge in self._edges()}
            edges = [edge for edge in _padding.computed(tile._edges) if edge not in dropped]
            tile = _shapes.fill_padding(tile, edges, _shapes.identity(combiner, view.dtype))
        indices, along, until = [], list(self.along), ""
        # A store can end one dimension early. Other padding inside the tensor is sent to the
        # coordinate -1, where stores are dropped.
        for dim, part in enumerate(self.parts):
            if isinstance(part, Block) and part._is_clipped_by(view.shape[dim]):
                indices.append(part.start)
            elif isinstance(part, Block) and not until:
                indices.append(part.start)
                until = f" until {_arithmetic.operand(part.stop)._ssa} dim {dim}"
            elif isinstance(part, Block):
                inside = _arithmetic.where(part.indices < part.stop, part.indices, -1)
                indices.append(_shapes.place(inside, [along[dim]], rank))
                along[dim] = -1
            elif isinstance(part, Tile):
                indices.append(_shapes.fill_padding(part, part._edges, -1))
            else:
                indices.append(part)
        address = view._address(indices, along, len(tile.shape)) + until
        head = f"tile.atomic {combiner}" if combiner else "tile.store"
        _trace.current().write(f"{head} {tile._ssa}, {address} : {tile._type}, {view._memref}")

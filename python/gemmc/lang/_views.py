"""Tensor arguments: loading and storing tiles, with or without block scales."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NoReturn

from . import _arithmetic, _axes, _padding, _shapes, _trace
from ._arithmetic import formula_of, integer, multiple_of
from ._blocks import Block, plus, span
from ._control import require
from ._dtypes import DType, as_dtype, f32, i32
from ._padding import Edges
from ._sizes import cdiv
from ._tile import NotATile, Shape, Tile, emit, type_text


class View(NotATile):
    """A tensor argument. Indexing it loads a tile, and assigning to an index stores one."""

    __module__ = "gemmc"
    _as_operand = "index a tensor to load a tile of it"

    def __init__(self, name: str, ssa: str, memref: str, dtype: DType, constant: bool) -> None:
        self.dtype = dtype
        self.shape: tuple[Any, ...] = ()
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
        return _Access(self, key).load()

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
            raise _trace.error(f"an index into `{name}` must be a block or i32, not {index!r}")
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


class ScaledView:
    """A tensor whose every block has a scale. Indexing it gives an operand for `dot`."""

    _as_operand = View._as_operand

    def __init__(
        self, view: View, scales: View, block: list[int | None], offset: list[Any], is_exact: bool
    ):
        self.shape = view.shape
        self._view = view
        self._scales = scales
        self._block = block
        self._offset = offset
        # Whether the host checks that there are no more scales than the tensor needs.
        self._is_exact = is_exact

    def __repr__(self) -> str:
        return f"the scaled tensor `{self._view._name}`"

    def __iter__(self) -> NoReturn:
        self._view.__iter__()

    def __getitem__(self, key: Any) -> ScaledTile:
        access = _Access(self._view, key)
        if self._block[-2:-1] == [1] and isinstance(access.parts[-2], Block):
            # A dot takes one column of these scales at a time, which TMA can move if it is compact.
            self._scales._prefer_columns()
        return ScaledTile(self, access, access.load(), transposed=False)

    def _has_spare_scales(self, dim: int) -> bool:
        """Whether the scales may go on past those of the tensor's last elements."""
        if self._is_exact:
            return False
        sizes = self._scales.shape[dim], self.shape[dim], self._offset[dim], self._block[dim]
        have, extent, offset, block = sizes
        return not all(isinstance(n, int) for n in sizes) or have > cdiv(extent + offset, block)

    def _load_scales(self, access: _Access, depth_dim: int | None = None, piece: int = 1) -> Tile:
        """A scale for each element of the access, or for each `piece` along one view dimension."""
        indices, along, block = [], list(access.along), []
        shape = list(access.shape)
        for dim, (part, size, offset) in enumerate(
            zip(access.parts, self._block, self._offset, strict=True)
        ):
            unit = piece if dim == depth_dim else 1
            if dim == depth_dim:
                shape[along[dim]] //= piece
            if size is None:
                indices.append(0)
                along[dim] = -1
            elif isinstance(part, Block):
                indices.append(
                    part._start_in(unit, offset) if unit > 1 else plus(part.start, offset)
                )
            else:
                indices.append(plus(part, offset))
            block.append(1 if size is None else size // unit)
        return self._scales._load(indices, along, tuple(shape), block).to(f32)


class ScaledTile:
    """A tile with its scales. `dot` applies them to each block's sum."""

    _as_operand = "a scaled tile goes to `dot`, or through `.to(f32)`, which applies its scales"

    def __init__(self, source: ScaledView, access: _Access, values: Tile, transposed: bool) -> None:
        self.shape = values.shape
        self._source = source
        self._access = access
        self._values = values
        self._transposed = transposed
        self._scope = values._scope

    def __repr__(self) -> str:
        return f"scaled {self._values!r}"

    @property
    def T(self) -> ScaledTile:
        """The tile with its dimensions reversed."""
        return ScaledTile(self._source, self._access, self._values.T, not self._transposed)

    def to(self, dtype: Any) -> Tile:
        """The values times their scales."""
        scales = self._source._load_scales(self._access)
        product: Tile = self._values * (scales.T if self._transposed else scales)
        return product.to(as_dtype(dtype))

    def __matmul__(self, other: Any) -> Tile:
        from ._dot import dot

        return dot(self, other)

    def _depth_dim(self) -> int:
        """The dimension of the view that this matrix's columns run along."""
        along, column = self._access.along, 0 if self._transposed else 1
        if column not in along:
            raise _trace.error("a scaled operand of `dot` needs a block, not a gather, along K")
        return along.index(column)

    def _piece(self) -> int:
        """The longest run along K that never crosses from one scale to the next."""
        dim = self._depth_dim()
        part, size = self._access.parts[dim], self._source._block[dim]
        if size is None:
            return int(part.size)
        origin, offset = part._origin, self._source._offset[dim]
        if isinstance(origin, int) and isinstance(offset, int):
            return math.gcd(part.size, size, origin + offset)
        return math.gcd(part.size, size, multiple_of(origin), multiple_of(offset))

    def _scales(self, piece: int, depth_edges: Edges) -> Tile:
        """A scale for each `piece` along K, which is zero for a piece that is all padding.

        Such a piece sums to zero, but its scale is unused memory, and may be NaN.
        """
        dim = self._depth_dim()
        scales = self._source._load_scales(self._access, dim, piece)
        scales = scales.T if self._transposed else scales
        if self._source._block[dim] is None:
            return scales
        loads_zero = not self._source._has_spare_scales(dim)
        edges = [
            edge._replace(steps=(edge.steps[0], edge.steps[1] * piece))
            for edge in depth_edges
            if not (edge.zero and loads_zero and edge in self._values._edges)
            and not (edge.cut._is_never_empty and edge.offset == 0 and piece == self.shape[1])
        ]
        return _shapes.fill_padding(scales, edges, 0.0)


def _per_dimension(values: Any, rank: int, usual: int, what: str) -> list[Any]:
    if not isinstance(values, tuple | list) or len(values) > rank:
        raise _trace.error(f"`{what}` must be a tuple of up to {rank} entries, not {values!r}")
    return [usual] * (rank - len(values)) + list(values)


def scaled(view: View, scales: View, block: Any, *, offset: Any = None) -> ScaledView:
    """`view`, in which the element at `i` is multiplied by `scales[(i + offset) // block]`.

    `block` and `offset` are tuples for the last dimensions. A block of None is the whole dimension.
    """
    if not isinstance(view, View) or not isinstance(scales, View):
        raise _trace.error(f"`scaled` takes two tensor arguments, not {view!r} and {scales!r}")
    rank = len(view.shape)
    if len(scales.shape) != rank or not scales.dtype._is_float:
        raise _trace.error(
            f"`{scales._name}` must hold floats, and have the rank of `{view._name}`"
        )
    sizes = [
        None if size is None else _shapes.positive(size, "a scale block's size")
        for size in _per_dimension(block, rank, 1, "block")
    ]
    shifts = _per_dimension(() if offset is None else offset, rank, 0, "offset")
    shifts = [integer(shift, "a scale offset") for shift in shifts]
    for dim, (size, shift) in enumerate(zip(sizes, shifts, strict=True)):
        _require_scales(view, scales, dim, size, shift, exact=offset is None)
    return ScaledView(view, scales, sizes, shifts, is_exact=offset is None)


def _require_scales(
    view: View, scales: View, dim: int, size: int | None, shift: Any, exact: bool
) -> None:
    """A missing scale would read as zero, so the host checks what it can know."""
    trace, have, extent = _trace.current(), scales.shape[dim], view.shape[dim]
    if isinstance(shift, int) and shift < 0:
        raise _trace.error(f"a scale offset must not be negative, but is {shift}")
    if formula_of(shift) is None or (isinstance(shift, Tile) and shift._scope is not trace.root):
        return
    blocks = f"each {size} of `{view._name}`" if size else f"all of `{view._name}`"
    message = f"must have one scale for {blocks} along dimension {dim}"
    with trace.at_root():
        end = plus(extent, shift)
        need = 1 if size is None else end if size == 1 else cdiv(end, size)
        if isinstance(shift, Tile):
            message += ", from an offset that is not negative"
            require((have >= need) & (shift >= 0), message, scales._name)
        elif formula_of(have) != formula_of(need):
            require(have == need if exact else have >= need, message, scales._name)

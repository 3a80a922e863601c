"""Tensors and tiles with block scales."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from typing import Any, NoReturn

from . import _arithmetic, _padding, _shapes, _trace
from ._arithmetic import formula_of, integer, multiple_of
from ._blocks import Block, plus
from ._control import require
from ._dtypes import DType, as_dtype, e8m0, f32, u4, u8
from ._padding import Edges
from ._sizes import cdiv
from ._tile import Tile
from ._views import View, _Access


class ScaledView:
    """A tensor whose every block has a scale. Indexing it gives an operand for `dot`."""

    _as_operand = View._as_operand

    def __init__(
        self,
        view: View,
        scales: View,
        zeros: View | int | None,
        block: list[int | None],
        offset: list[Any],
        is_exact: bool,
    ):
        self.shape = view.shape
        self._view = view
        self._scales = scales
        self._zeros = zeros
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
        return _LoadedTile(self, access, self._view._read(access), transposed=False)

    def _has_spare_scales(self, dim: int) -> bool:
        """Whether the scales may go on past those of the tensor's last elements."""
        if self._is_exact:
            return False
        sizes = self._scales.shape[dim], self.shape[dim], self._offset[dim], self._block[dim]
        have, extent, offset, block = sizes
        return not all(isinstance(n, int) for n in sizes) or have > cdiv(extent + offset, block)

    def _load_blocks(
        self, view: View, access: _Access, depth_dim: int | None = None, piece: int = 1
    ) -> Tile:
        """Of the scales or the zero points, one for each element of the access.

        Along `depth_dim` of the tensor, it gives one for each `piece`.
        """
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
        return view._load(indices, along, tuple(shape), block)


def _scale_dtype(stored: DType) -> DType:
    """Checkpoints hold E8M0 as unsigned bytes."""
    return e8m0 if stored is u8 else stored


def _as_floats(scales: Tile) -> Tile:
    return (scales.bitcast(e8m0) if scales.dtype is u8 else scales).to(f32)


class ScaledTile(ABC):
    """A tile with its scales. `dot` applies them to each block's sum."""

    _as_operand = "a scaled tile goes to `dot`, or through `.to(f32)`, which applies its scales"
    _has_zeros = False

    def __init__(self, values: Tile, scale_dtype: DType) -> None:
        self.shape = values.shape
        self._values = values
        self._scale_dtype = _scale_dtype(scale_dtype)
        self._scope = values._scope

    def __repr__(self) -> str:
        return f"scaled {self._values!r}"

    @property
    @abstractmethod
    def T(self) -> ScaledTile:
        """The tile with its dimensions reversed."""

    def to(self, dtype: Any) -> Tile:
        """The values times their scales."""
        product: Tile = self._centred() * self._element_scales()
        return product.to(as_dtype(dtype))

    def __matmul__(self, other: Any) -> Tile:
        from ._dot import dot

        return dot(self, other)

    def _centred(self) -> Tile:
        """The values, less their zero points."""
        return self._values

    @abstractmethod
    def _element_scales(self) -> Tile: ...

    @abstractmethod
    def _piece(self) -> int:
        """The longest run along K that never crosses from one scale to the next."""

    @abstractmethod
    def _scales(self, piece: int, depth_edges: Edges) -> Tile:
        """A scale for each `piece` along K, which is zero for a piece that is all padding.

        Such a piece sums to zero, but its scale is unused memory, and may be NaN.
        """


def _in_pieces(edges: Edges, piece: int) -> list[_padding.Edge]:
    return [edge._replace(steps=(edge.steps[0], edge.steps[1] * piece)) for edge in edges]


class _ComputedTile(ScaledTile):
    """A matrix whose scales are a tile too, with one for each of its equal blocks."""

    def __init__(self, values: Tile, scales: Tile) -> None:
        super().__init__(values, scales.dtype)
        self._stored = scales

    @property
    def T(self) -> ScaledTile:
        return _ComputedTile(self._values.T, self._stored.T)

    def _repeated(self, columns: int) -> Tile:
        """A scale for each row, and for each of `columns` equal parts of it."""
        (high, wide), rows = self._stored.shape, self.shape[0]
        # The values say which blocks the result runs along, and where its padding is.
        scales = _shapes.relabelled(_as_floats(self._stored), (), ()).reshape(high, 1, wide, 1)
        shape = high, rows // high, wide, columns // wide
        return _shapes.broadcast(scales, f32, shape, (None,) * 4).reshape(rows, columns)

    def _element_scales(self) -> Tile:
        return self._repeated(self.shape[1])

    def _piece(self) -> int:
        return self.shape[1] // self._stored.shape[1]

    def _scales(self, piece: int, depth_edges: Edges) -> Tile:
        scales = self._repeated(self.shape[1] // piece)
        return _shapes.fill_padding(scales, _in_pieces(depth_edges, piece), 0.0)


class _LoadedTile(ScaledTile):
    """Part of a scaled tensor. Its scales are loaded once it is known how many are needed."""

    def __init__(self, source: ScaledView, access: _Access, values: Tile, transposed: bool) -> None:
        super().__init__(values, source._scales.dtype)
        self._source = source
        self._access = access
        self._transposed = transposed
        self._has_zeros = source._zeros is not None

    @property
    def T(self) -> ScaledTile:
        return _LoadedTile(self._source, self._access, self._values.T, not self._transposed)

    def _oriented(self, tile: Tile) -> Tile:
        return tile.T if self._transposed else tile

    def _centred(self) -> Tile:
        zeros: View | Tile | int | None = self._source._zeros
        if isinstance(zeros, View):
            zeros = self._oriented(self._source._load_blocks(zeros, self._access))
        return self._values if zeros is None else _arithmetic.binary("-", self._values, zeros)

    def _element_scales(self) -> Tile:
        source = self._source
        return self._oriented(_as_floats(source._load_blocks(source._scales, self._access)))

    def _depth_dim(self) -> int:
        """The dimension of the view that this matrix's columns run along."""
        along, column = self._access.along, 0 if self._transposed else 1
        if column not in along:
            raise _trace.error("a scaled operand of `dot` needs a block, not a gather, along K")
        return along.index(column)

    def _piece(self) -> int:
        dim = self._depth_dim()
        part, size = self._access.parts[dim], self._source._block[dim]
        if size is None:
            return int(part.size)
        origin, offset = part._origin, self._source._offset[dim]
        if isinstance(origin, int) and isinstance(offset, int):
            return math.gcd(part.size, size, origin + offset)
        return math.gcd(part.size, size, multiple_of(origin), multiple_of(offset))

    def _scales(self, piece: int, depth_edges: Edges) -> Tile:
        source, dim = self._source, self._depth_dim()
        scales = source._load_blocks(source._scales, self._access, dim, piece)
        scales = self._oriented(_as_floats(scales))
        if source._block[dim] is None:
            return scales
        loads_zero = not source._has_spare_scales(dim)
        edges = tuple(
            edge
            for edge in depth_edges
            if not (edge.zero and loads_zero and edge in self._values._edges)
            and not (edge.cut._is_never_empty and edge.offset == 0 and piece == self.shape[1])
        )
        return _shapes.fill_padding(scales, _in_pieces(edges, piece), 0.0)


def _per_dimension(values: Any, rank: int, usual: int, what: str) -> list[Any]:
    if not isinstance(values, tuple | list) or len(values) > rank:
        raise _trace.error(f"`{what}` must be a tuple of up to {rank} entries, not {values!r}")
    return [usual] * (rank - len(values)) + list(values)


def scaled(view: Any, scales: Any, block: Any, *, offset: Any = None, zeros: Any = None) -> Any:
    """`view`, in which the element at `i` is multiplied by `scales[(i + offset) // block]`.

    A dot of its tiles scales each block's sum and adds it in full f32. `.to(f32)` on such a tile
    multiplies the scales out instead. The blocks of a dot's two operands may differ.

    Tiles may be deeper or shallower than a block, and may straddle blocks. Along K, the tile's
    depth, its start, the block and the offset must all be multiples of 32 bytes. Write a run-time
    one as `count * 32`, so that tracing can tell.

    Applying scales never rounds a 4-bit operand. They are multiplied into it only where its 16-bit
    type holds every product: E8M0 into BF16, and E4M3 into either. Any other scale multiplies its
    block's sum in f32, and its block must then span a multiple of 32 bytes in the multiplied type.
    A weight beyond the range of f32 may give infinity.

    Args:
        view: A tensor, plain or `packed`. Or a matrix tile that the kernel computed, such as by
            quantising.
        scales: A tensor if `view` is one, and otherwise a tile. Scales of u8 are read as E8M0.
        block: The elements that share a scale, in the last dimensions, such as `(1, 128)` or
            `(128, 128)`. None is the whole dimension: `(1, None)` takes scales of `[M, 1]`, and
            `(None, None)` takes `[1, 1]`.
        offset: A tuple for the last dimensions. It serves a shard that starts inside a block.
        zeros: What is first subtracted from a tensor of u4, as in `(code - 8) * scale`. It is a
            number from 0 to 15, or a packed tensor of u4 with an element for each scale.
    """
    are_tiles = all(isinstance(v, Tile) and len(v.shape) == 2 for v in (view, scales))
    if not are_tiles and not (isinstance(view, View) and isinstance(scales, View)):
        raise _trace.error(
            f"`scaled` takes two tensor arguments or two matrix tiles, not {view!r} and {scales!r}"
        )
    rank = len(view.shape)
    if not _scale_dtype(scales.dtype)._is_float:
        raise _trace.error(
            f"the scales must be floats, not {scales!r}"
            if are_tiles
            else f"`{scales._name}` must hold floats, not {scales.dtype}"
        )
    if len(scales.shape) != rank:
        raise _trace.error(
            f"`{scales._name}` must have the rank of `{view._name}`, {rank}, not "
            f"{len(scales.shape)}; it has a size of 1 where one scale covers a whole dimension"
        )
    sizes = [
        None if size is None else _shapes.positive(size, "a scale block's size")
        for size in _per_dimension(block, rank, 1, "block")
    ]
    if are_tiles:
        if offset is not None or zeros is not None:
            raise _trace.error("`offset` and `zeros` are for tensors; a tile can be computed on")
        return _scaled_tile(_arithmetic.operand(view), _arithmetic.operand(scales), sizes)
    if zeros is not None:
        _check_zeros(view, zeros)
    shifts = _per_dimension(() if offset is None else offset, rank, 0, "offset")
    shifts = [integer(shift, "a scale offset") for shift in shifts]
    for dim, (size, shift) in enumerate(zip(sizes, shifts, strict=True)):
        _require_scales(view, scales, dim, size, shift, exact=offset is None)
        if isinstance(zeros, View):
            # The last word of packed zero points may have some to spare.
            _require_scales(view, zeros, dim, size, shift, exact=False, what="zero point")
    return ScaledView(view, scales, zeros, sizes, shifts, is_exact=offset is None)


def _scaled_tile(values: Tile, scales: Tile, block: list[int | None]) -> ScaledTile:
    sizes = zip(values.shape, scales.shape, block, strict=True)
    if any(count * (size or whole) != whole for whole, count, size in sizes):
        raise _trace.error(
            f"{values!r} must be whole blocks of {tuple(block)} with a scale each, not {scales!r}"
        )
    return _ComputedTile(values, scales)


def _check_zeros(view: View, zeros: Any) -> None:
    if view.dtype is not u4:
        raise _trace.error(f"only a tensor of u4 takes `zeros`, and `{view._name}` is {view.dtype}")
    is_tensor = (
        isinstance(zeros, View) and zeros.dtype is u4 and len(zeros.shape) == len(view.shape)
    )
    if not is_tensor and not (type(zeros) is int and 0 <= zeros < 16):
        raise _trace.error(
            f"`zeros` must be a number from 0 to 15, or a `packed` tensor of u4 with the rank of "
            f"`{view._name}`, not {zeros!r}"
        )


def _require_scales(
    view: View,
    scales: View,
    dim: int,
    size: int | None,
    shift: Any,
    exact: bool,
    what: str = "scale",
) -> None:
    """A missing scale would read as zero, so the host checks what it can know."""
    trace, have, extent = _trace.current(), scales.shape[dim], view.shape[dim]
    if isinstance(shift, int) and shift < 0:
        raise _trace.error(f"a scale offset must not be negative, but is {shift}")
    if formula_of(shift) is None or (isinstance(shift, Tile) and shift._scope is not trace.root):
        return
    blocks = f"each {size} of `{view._name}`" if size else f"all of `{view._name}`"
    message = f"must have one {what} for {blocks} along dimension {dim}"
    with trace.at_root():
        end = plus(extent, shift)
        need = 1 if size is None else end if size == 1 else cdiv(end, size)
        if isinstance(shift, Tile):
            message += ", from an offset that is not negative"
            require((have >= need) & (shift >= 0), message, scales._name)
        elif formula_of(have) != formula_of(need):
            require(have == need if exact else have >= need, message, scales._name)

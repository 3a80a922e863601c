"""Tensors that live for one call, and carry results from one `work` loop to a later one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from . import _arithmetic, _trace
from ._control import require
from ._dtypes import Annotation, i32
from ._layouts import MAX_ALIGNMENT, Layout
from ._tile import Tile, emit
from ._views import View


class Scratch(View):
    """Its type is an MLIR alias, since the uses that follow decide the layout."""

    def __init__(self, name: str, number: int, tensor: Annotation, shape: Sequence[Any]) -> None:
        super().__init__(name, f"%scratch.{number}", f"!scratch{number}", tensor.dtypes[0], False)
        self.shape = tuple(shape)
        self._is_stored = False
        self._is_column_major = tensor.column_major
        self._has_row_scales = False

    def _write(self, key: Any, value: Any, combiner: str | None = None) -> None:
        self._is_stored |= combiner is None
        super()._write(key, value, combiner)

    def _address(self, indices: Sequence[Any], along: Sequence[int], rank: int) -> str:
        if not self._is_stored:
            raise _trace.error(
                f"nothing has been stored to `{self._name}` yet, and scratch memory starts "
                "undefined; fill it in an earlier `work` loop"
            )
        return super()._address(indices, along, rank)

    def _prefer_columns(self) -> None:
        self._has_row_scales = True

    def _order(self) -> tuple[int, ...]:
        """The dimensions, from that whose elements are neighbours in memory."""
        dims = tuple(range(len(self.shape)))
        if self._is_column_major:
            return dims
        return (*dims[-2:], *dims[-3::-1]) if self._has_row_scales else dims[::-1]

    def _layout(self) -> Layout:
        """Compact, but that each run of neighbours starts where TMA can take it."""
        shape = tuple(None if isinstance(size, Tile) else int(size) for size in self.shape)
        if 0 in shape:
            return Layout(self.dtype, shape, (), self.dtype.itemsize).with_any_strides()
        strides: dict[int, int | None] = {}
        step: int | None = 1
        for dim in self._order():
            unit = 1 if strides else MAX_ALIGNMENT // self.dtype.itemsize
            strides[dim], size = step, shape[dim]
            step = None if step is None or size is None else step * -(-size // unit) * unit
        return Layout(self.dtype, shape, tuple(map(strides.get, sorted(strides))), MAX_ALIGNMENT)


def scratch(tensor: Annotation, name: str | None = None) -> View:
    """A tensor such as `bf16[M, N]` that lives for one call.

    One `work` loop stores to it, and later ones load from it. Its values start undefined, so a load
    or an atomic that comes before every store is refused.

    It is row-major, with rows padded to 16 bytes, or column-major for `f32[N, M].T`. One that holds
    the scales of single rows for `scaled` is laid out in columns without being asked.

    Scratch tensors that are never in use together share memory. That comes from PyTorch's allocator
    in a call on PyTorch tensors, and otherwise from gemmc's runtime.

    Args:
        tensor: A dtype, with a shape that is computed from sizes, constants and scalar arguments.
            The result's `shape` gives it.
        name: What schedules and errors call it.
    """
    trace = _trace.current()
    if not isinstance(tensor, Annotation) or tensor.shape is None or len(tensor.dtypes) != 1:
        raise _trace.error("`scratch` takes one dtype with a shape, such as bf16[M, N]")
    if tensor.optional or tensor.constant:
        raise _trace.error("a scratch tensor can be neither optional nor constant")
    if trace.scope is not trace.root:
        raise _trace.error("`scratch` stands outside the `work` loops, which share the tensor")
    number = len(trace.scratch)
    name = f"scratch {number + 1}" if name is None else name
    if not isinstance(name, str) or not name or name in trace.names:
        raise _trace.error(f"a scratch tensor needs a name of its own, not {name!r}")
    shape = [_arithmetic.integer(size, "a scratch tensor's size") for size in tensor.shape]
    if any(_arithmetic.formula_of(size) is None for size in shape):
        raise _trace.error("a scratch tensor's shape must come from sizes and scalar arguments")
    if any(isinstance(size, int) and size < 0 for size in shape):
        raise _trace.error(f"a scratch tensor cannot have the shape {shape}")
    view = Scratch(name, number, tensor, shape)
    view._declared = tuple(map(repr, tensor.shape))
    trace.scratch.append(view)
    trace.names.add(name)
    for dim, size in enumerate(shape):
        if isinstance(size, Tile):
            # The cost model and the linker both read a dynamic size's definition from this.
            actual = emit(f"tile.dim {view._ssa}, {dim} : {view._memref}", i32, ())
            actual._formula = view._ssa, dim
            require(actual == size, f"is sized along dimension {dim}", name)
    return view

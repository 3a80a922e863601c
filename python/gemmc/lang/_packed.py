"""Tensors of 4-bit values, which arrive as the bytes or words that hold them."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from typing import Any

from . import _arithmetic, _shapes, _trace
from ._blocks import Block
from ._dtypes import DType, e2m1, i4, i8, i32, u4, u8
from ._tile import Shape, Tile, emit, type_text
from ._views import View, _Access


class PackedView(View):
    """Its shape and its indices count 4-bit values."""

    def __init__(self, words: View, dtype: DType, axis: int) -> None:
        super().__init__(words._name, words._ssa, words._memref, dtype, words._constant)
        self._words, self._axis, self._per_word = words, axis, words.dtype._bits // 4
        if words._declared:
            size = words._declared[axis]
            whole = re.fullmatch(rf"\((\w+) // {self._per_word}\)", size)
            unpacked = whole[1] if whole else f"{self._per_word} * {size}"
            self._declared = _with(words._declared, axis, unpacked)
        with _trace.current().at_root():
            self.shape = _with(words.shape, axis, words.shape[axis] * self._per_word)

    def _write(self, key: Any, value: Any, combiner: str | None = None) -> None:
        raise _trace.error(f"a packed tensor is only read; store the bytes of `{self._name}`")

    def _read(self, access: _Access) -> Tile:
        """Whole bytes are loaded once and unpacked, which the compiler does a word at a time."""
        part, dim = access.parts[self._axis], access.along[self._axis]
        if (
            self._per_word != 2
            or not isinstance(part, Block)
            or math.gcd(part.size, _arithmetic.multiple_of(part._origin)) % 2
        ):
            return access.load()
        starts = [each.start if isinstance(each, Block) else each for each in access.parts]
        starts[self._axis] = part._start_in(2, 0)
        held = self._words._load(starts, access.along, _with(access.shape, dim, part.size // 2))
        text = (
            f"tile.unpack {self.dtype} {held._ssa} dim {dim} : {held._type} -> "
            f"{type_text(self.dtype, access.shape)}"
        )
        return emit(text, self.dtype, access.shape, access.axes, access._edges())

    def _load(
        self, indices: Sequence[Any], along: Sequence[int], shape: Shape, block: Sequence[int] = ()
    ) -> Tile:
        """Each element loads the word that holds it, and picks its own four bits."""
        block, axis = tuple(block) or (1,) * len(along), self._axis
        words = self._words._load(
            indices, along, shape, _with(block, axis, block[axis] * self._per_word)
        )
        place = indices[axis]
        if along[axis] >= 0:
            place = place + _shapes.place(
                _shapes.iota(shape[along[axis]]), [along[axis]], len(shape)
            )
        code = words >> ((place // block[axis] & self._per_word - 1) * 4) & 15
        return _arithmetic.retyped(_decoded(code, self.dtype), self.dtype)


def _with(values: Sequence[Any], index: int, value: Any) -> tuple[Any, ...]:
    return (*values[:index], value, *values[index + 1 :])


def _decoded(code: Any, dtype: DType) -> Any:
    if dtype is not e2m1:
        return (code ^ 8) - 8 if dtype is i4 else code
    exponent, fraction = code >> 1 & 3, code & 1
    quarters = _arithmetic.where(exponent == 0, 2 * fraction, 2 + fraction << exponent)
    return quarters * _arithmetic.where(code < 8, 0.25, -0.25)


def packed(tensor: View, dtype: DType, axis: int = -1) -> View:
    """`tensor`, whose every element holds several values of e2m1, i4 or u4, the lowest bits first.

    It has u8, i8 or i32 elements. The result's shape and indices count the 4-bit values, so it is 2
    or 8 times as long along `axis`. It can be loaded from, and not stored to.

    A block of whole bytes is converted a word at a time. Any other index, and a tensor of i32, is
    read an element at a time, which suits zero points but not a matrix.
    """
    if not isinstance(tensor, View) or tensor.dtype not in (u8, i8, i32):
        found = f"{tensor!r} of {tensor.dtype}" if isinstance(tensor, View) else repr(tensor)
        raise _trace.error(f"`packed` takes a tensor argument of u8, i8 or i32, not {found}")
    if not any(dtype is choice for choice in (e2m1, i4, u4)):
        raise _trace.error(f"`packed` reads e2m1, i4 or u4, not {dtype!r}")
    dim, rank = _shapes.static(axis, "an axis"), len(tensor.shape)
    if not -rank <= dim < rank:
        raise _trace.error(f"{tensor!r} has no dimension {dim}")
    return PackedView(tensor, dtype, dim % rank)

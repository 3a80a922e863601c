"""Variables: the only values that change from one trip of a loop to the next."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from . import _arithmetic, _padding, _shapes, _trace
from ._dtypes import f32
from ._tile import Tile


def _update(symbol: str) -> Callable[[Any, Any], Any]:
    def method(self: Variable, other: Any) -> Variable:
        self.set(_arithmetic.binary(symbol, self, other))
        return self

    return method


class Variable(Tile):
    """A tile or scalar that `set`, `+=` and the like change in place. It keeps its type."""

    __module__ = "gemmc"

    def __init__(self, value: Tile) -> None:
        super().__init__(value._ssa, value.dtype, value.shape, value._axes)
        self._in_flight = value._in_flight
        self._value = value
        self._scope.variables.append(self)

    def _read(self) -> Tile:
        _trace.check_visible(self._scope, "this variable", self._made)
        return self._value

    def _rebound(self, name: str) -> Tile:
        """The value under another name, as a region's argument or result."""
        value = self._value
        tile = Tile(name, self.dtype, self.shape, self._axes, _padding.computed(value._edges))
        if value._in_flight:
            tile._in_flight, tile._made = True, value._made
        return tile

    def set(self, value: Any) -> None:
        """Replaces the value, converting and broadcasting as a store does."""
        old = self._read()
        if any(scope.kind == "work loop" for scope in _trace.current().scopes[self._scope.depth :]):
            raise _trace.error(
                "items of `work` are independent, so they cannot change a variable made outside it",
                (self._made, "the variable is made here"),
            )
        if self._in_flight:
            new = value._read() if isinstance(value, Tile) else None
            if new is None or new._type != self._type:
                raise _trace.error(f"the variable holds {self!r}, not {value!r}")
        else:
            converted = _arithmetic.assignable(value, self.dtype, "the variable")
            new = _shapes.broadcast(converted, self.dtype, self.shape, self._axes)
        # Padding that belongs to one trip of an inner loop must not outlast that trip.
        passing = [edge for edge in new._edges if edge.block._scope.depth > self._scope.depth]
        lasting = [edge for edge in new._edges if edge not in passing]
        if not self._in_flight:
            new = _shapes.fill_padding(new, passing, old)
        self._value = _shapes.relabelled(
            new, self._axes, _padding.computed([*old._edges, *lasting])
        )
        self._value._in_flight, self._value._made = self._in_flight, new._made

    def __iadd__(self, other: Any) -> Variable:
        product = other._read() if isinstance(other, Tile) else None
        if product is not None and product._add_to and product._type == self._type:
            self.set(product._add_to(_arithmetic.operand(self)))
        else:
            self.set(self + other)
        return self

    __isub__, __imul__, __itruediv__ = _update("-"), _update("*"), _update("/")
    __ifloordiv__, __imod__ = _update("//"), _update("%")
    __iand__, __ior__, __ixor__ = _update("&"), _update("|"), _update("^")
    __ilshift__, __irshift__ = _update("<<"), _update(">>")


def var(value: Any) -> Variable:
    """A variable that starts as `value`: a number, a tile, or an MMA in flight."""
    return Variable(value._read() if isinstance(value, Tile) else _arithmetic.operand(value))


def accumulator(*shape: Any) -> Variable:
    """A variable of f32 zeros. Each entry of `shape` is a block or a count."""
    return Variable(_shapes.full(_shapes.unpacked(shape), 0.0, f32))

"""Variables: the only values that change from one trip of a loop to the next."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable
from typing import Any

from . import _arithmetic, _padding, _shapes, _trace
from ._dtypes import f32
from ._limits import Passage
from ._padding import Edge, Edges
from ._tile import Tile

_serial_numbers = itertools.count()


def _update(symbol: str) -> Callable[[Any, Any], Any]:
    def method(self: Variable, other: Any) -> Variable:
        self.set(_arithmetic.binary(symbol, self, other))
        return self

    return method


def _is_computed_from(new: Tile, old: Tile, scopes: list[_trace.Scope]) -> bool:
    """Follows the operations written so far in `scopes` back from `new`."""
    needed = {new._name}
    for line in reversed([line for scope in scopes for line in scope.lines]):
        if needed.intersection(re.findall(r"%\d+", line.text.partition("=")[0])):
            needed.update(re.findall(r"%\d+", line.text))
    return old._name in needed


class Variable(Tile):
    """A tile or scalar that `set`, `+=` and the like change in place. It keeps its type.

    As with a NumPy array, `old = top` only gives it another name. `old = +top` keeps its value.

    It has the padding that it was made with, and that of the value that it holds at the moment.
    Where a new value has padding from a block made inside an inner loop, the variable keeps its old
    value. So it does when `+=` or the like updates it from a span made under `when`.

    One that is made from counts, and not blocks, runs along the blocks of the value that it holds.
    """

    __module__ = "gemmc"

    def __init__(self, value: Tile) -> None:
        super().__init__(value._ssa, value.dtype, value.shape, value._axes)
        self._in_flight = value._in_flight
        self._value = value
        # A variable keeps its shape, and so the padding that it is made with.
        self._own_edges = _padding.computed(value._edges)
        self._new_maximum = ""
        self._number = next(_serial_numbers)
        # The depth of the innermost open scope that has used it.
        self._reach = self._scope.depth

    def _read(self) -> Tile:
        _trace.check_visible(self._scope, "this variable", self._made)
        # A variable enters a region at its first use there, so unused ones cost the region nothing.
        trace = _trace.current()
        for scope in trace.scopes[self._reach :]:
            with trace.within(scope):
                scope.passages.append(Passage(self))
            self._reach = scope.depth
        return self._value

    def _check_subtraction(self, other: Tile) -> None:
        """A running softmax that sets its maximum too early would rescale by `exp(0)`."""
        if self._read()._name == self._new_maximum == other._read()._name:
            _trace.warn(
                "this subtracts a variable's new value from itself; a variable changes in place, "
                "under all its names, so keep the old value with `old = +variable` before `set`"
            )

    def _rebound(self, name: str, edges: Edges) -> Tile:
        """The value under another name, as a region's argument or result."""
        value = self._value
        tile = Tile(name, self.dtype, self.shape, value._axes, edges)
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
        if self._in_flight:
            # Nothing can mask an MMA in flight, so it keeps the edges that last as long as it does.
            lasting = [edge for edge in new._edges if edge.cut._scope.depth <= self._scope.depth]
            self._own_edges = _padding.merged([*self._own_edges, *lasting])
        else:
            passing = _padding.computed(e for e in new._edges if self._outlasts(e, new, old))
            new = _shapes.fill_padding(new, passing, old)
            lasting = [edge for edge in _padding.computed(new._edges) if edge not in passing]
        # A dimension that was made from a count runs along the block of the value that it holds.
        axes = tuple(
            own or (axis if axis and axis._depth <= self._scope.depth else held)
            for own, axis, held in zip(self._axes, new._axes, old._axes, strict=True)
        )
        self._value = _shapes.relabelled(new, axes, _padding.merged([*self._own_edges, *lasting]))
        self._value._in_flight, self._value._made = self._in_flight, new._made
        line = value._line if isinstance(value, Tile) else None
        self._new_maximum = self._value._name if line and "= arith.maximumf" in line.text else ""

    def _outlasts(self, edge: Edge, new: Tile, old: Tile) -> bool:
        """Whether the variable keeps its old value beyond `edge`, rather than take its padding.

        The padding of one iteration must not outlast that iteration. Nor may an update under a
        `when` spoil what the variable has gathered so far.
        """
        # A loop forgets how a merge could be undone, but it is the same edge.
        own, *held = (e._replace(run=0, zero=False) for e in (edge, *old._edges))
        if own in held:
            return False  # The old value is padding there too.
        between = _trace.current().scopes[self._scope.depth : edge.cut._depth]
        if not between or any(scope.kind == "loop" for scope in between):
            return bool(between)
        return _is_computed_from(new, old, _trace.current().scopes[self._scope.depth :])

    def __iadd__(self, other: Any) -> Variable:
        product = other._read() if isinstance(other, Tile) else None
        if product is not None and product._add_to and product._type == self._type:
            self.set(product._add_to(_arithmetic.operand(self)))
        else:
            self.set(self + other)
        return self

    def __ipow__(self, exponent: int) -> Variable:
        self.set(self**exponent)
        return self

    __isub__, __imul__, __itruediv__ = _update("-"), _update("*"), _update("/")
    __ifloordiv__, __imod__ = _update("//"), _update("%")
    __iand__, __ior__, __ixor__ = _update("&"), _update("|"), _update("^")
    __ilshift__, __irshift__ = _update("<<"), _update(">>")


def var(value: Any) -> Variable:
    """A variable that starts as `value`: a number, a tile, or an MMA in flight.

    Only a variable changes from one iteration to the next, or leaves a loop or a `when`.

    ```python
    top = g.var(g.full(n, -math.inf))
    for m in g.steps(M, 64):
        top.set(g.maximum(top, x[m, n].max(axis=m)))
    ```
    """
    return Variable(value._read() if isinstance(value, Tile) else _arithmetic.operand(value))


def accumulator(*shape: Any, dtype: Any = f32) -> Variable:
    """A variable of zeros. Each entry of `shape` is a block or a count."""
    return Variable(_shapes.full(_shapes.unpacked(shape), 0, dtype))

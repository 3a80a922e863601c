"""Symbolic sizes. In an annotation they build expressions; inside a kernel they are numbers."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from . import _trace

_Operation = Callable[[Any, Any], Any]


def cdiv(x: Any, y: Any) -> Any:
    """`x / y` rounded up, for integers, sizes and traced integers."""
    if not _trace.tracing() and (isinstance(x, Size) or isinstance(y, Size)):
        return _Expression("cdiv({}, {})", cdiv, x, y)
    x, y = resolve(x), resolve(y)
    for value in (x, y):
        if hasattr(value, "_cdiv"):
            return value._cdiv(x, y)
    return -(-operator.index(x) // operator.index(y))


def resolve(value: Any) -> Any:
    """A size's value in the kernel being traced. Anything else is returned as it is."""
    if not isinstance(value, Size):
        return value
    known = _trace.current().sizes
    for symbol in value._symbols():
        if symbol.name not in known:
            raise _trace.error(f"no argument of this call gives the size {symbol.name}")
    return value._evaluate(known)


def _arithmetic(form: str, operation: _Operation, reflected: bool = False) -> _Operation:
    def method(self: Size, other: Any) -> Any:
        x, y = (other, self) if reflected else (self, other)
        if _trace.tracing():
            return operation(resolve(x), resolve(y))
        return _Expression(form, operation, x, y) if form else NotImplemented

    return method


class Size:
    """A named extent, which takes its value from the arguments of each call.

    The value comes from the first dimension where the size stands alone, or from the kernel's
    constant of the same name. It is compiled in, and is a Python integer inside the kernel. A
    `dynamic` size is read at run time instead, and is an i32 scalar there. A size of 0 is always
    compiled in.

    A shape is made of integers, sizes, `+`, `-`, `*`, `//`, `%` and `cdiv`.
    """

    __module__ = "gemmc"

    def __init__(self, name: str, *, dynamic: bool = False) -> None:
        if not isinstance(name, str) or not name:
            raise _trace.error(f"a size needs a name, not {name!r}")
        self.name = name
        self.dynamic = dynamic

    def _symbols(self) -> Iterator[Size]:
        yield self

    def _evaluate(self, known: Mapping[str, Any]) -> Any:
        return known[self.name]

    def __repr__(self) -> str:
        return self.name

    def __index__(self) -> int:
        return operator.index(resolve(self))

    def __bool__(self) -> bool:
        return bool(resolve(self))

    def __neg__(self) -> Any:
        return 0 - self

    def __hash__(self) -> int:
        return id(self)

    __add__ = _arithmetic("({} + {})", operator.add)
    __radd__ = _arithmetic("({} + {})", operator.add, True)
    __sub__ = _arithmetic("({} - {})", operator.sub)
    __rsub__ = _arithmetic("({} - {})", operator.sub, True)
    __mul__ = _arithmetic("({} * {})", operator.mul)
    __rmul__ = _arithmetic("({} * {})", operator.mul, True)
    __floordiv__ = _arithmetic("({} // {})", operator.floordiv)
    __rfloordiv__ = _arithmetic("({} // {})", operator.floordiv, True)
    __mod__ = _arithmetic("({} % {})", operator.mod)
    __rmod__ = _arithmetic("({} % {})", operator.mod, True)
    # These have no meaning in an annotation.
    __truediv__ = _arithmetic("", operator.truediv)
    __rtruediv__ = _arithmetic("", operator.truediv, True)
    __pow__, __rpow__ = _arithmetic("", operator.pow), _arithmetic("", operator.pow, True)
    __and__, __rand__ = _arithmetic("", operator.and_), _arithmetic("", operator.and_, True)
    __lshift__ = _arithmetic("", operator.lshift)
    __rlshift__ = _arithmetic("", operator.lshift, True)
    __rshift__ = _arithmetic("", operator.rshift)
    __rrshift__ = _arithmetic("", operator.rshift, True)
    __eq__ = _arithmetic("", operator.eq)
    __ne__ = _arithmetic("", operator.ne)
    __lt__ = _arithmetic("", operator.lt)
    __le__ = _arithmetic("", operator.le)
    __gt__ = _arithmetic("", operator.gt)
    __ge__ = _arithmetic("", operator.ge)


class _Expression(Size):
    def __init__(self, form: str, operation: _Operation, *operands: Any) -> None:
        for operand in operands:
            if not isinstance(operand, Size | int):
                raise _trace.error(f"a size is made of sizes and integers, not {operand!r}")
        super().__init__(form.format(*operands))
        self._operation = operation
        self._operands = operands

    def _symbols(self) -> Iterator[Size]:
        for operand in self._operands:
            yield from symbols(operand)

    def _evaluate(self, known: Mapping[str, Any]) -> Any:
        return self._operation(*(evaluate(operand, known) for operand in self._operands))


def is_symbol(extent: Size | int) -> bool:
    return type(extent) is Size


def symbols(extent: Size | int) -> list[Size]:
    return list(extent._symbols()) if isinstance(extent, Size) else []


def evaluate(extent: Size | int, known: Mapping[str, Any]) -> Any:
    return extent._evaluate(known) if isinstance(extent, Size) else extent

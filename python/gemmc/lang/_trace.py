"""The MLIR text being written while a kernel's function runs, and errors at the author's line."""

from __future__ import annotations

import functools
import linecache
import os
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from types import CodeType, FrameType
from typing import TYPE_CHECKING, Any, NamedTuple

from .._errors import CompileError

if TYPE_CHECKING:
    from ._limits import Passage
    from ._open import OpenSizes
    from ._schedule import Schedule
    from ._scratch import Scratch
    from ._tile import Tile

_LANGUAGE = os.path.dirname(__file__) + os.sep


class Place(NamedTuple):
    file: str
    line: int
    column: int


Location = tuple[Place, ...]
"""A call chain, innermost first."""


@dataclass(eq=False)
class Line:
    text: str
    location: Location = ()
    needed: bool = True
    """False for an operation that a later one may absorb, until something else uses it."""


@dataclass(eq=False)
class Scope:
    """The body of the function, a loop or a conditional."""

    kind: str
    location: Location
    depth: int
    lines: list[Line] = field(default_factory=list)
    passages: list[Passage] = field(default_factory=list)
    """One for each variable from outside that the body uses."""
    runs_over: list[tuple[str, Any]] = field(default_factory=list)
    """For each axis of a loop that covers a named size: the name, and the loop's block or index."""
    closed: bool = False
    repeat: Callable[[Tile], None] | None = None
    """For a `while` loop: ends the body, given the condition for another iteration."""

    def text(self) -> str:
        return "".join(line.text for line in self.lines if line.needed)


class WorkLoop(NamedTuple):
    """One that has ended."""

    line: Line
    schedule: Schedule | None
    written: dict[str, tuple[str, Location]]
    """By its MLIR name, each tensor that the loop writes: its own name, and the first store."""

    def over(self, kernels: Schedule) -> Schedule:
        """The kernel's schedule, with the fields that the loop gives instead."""
        return replace(kernels, **self.schedule._given()) if self.schedule else kernels


@functools.lru_cache(maxsize=1024)
def quote(text: str) -> str:
    """`text` as an MLIR string."""
    data = text.encode(errors="surrogateescape")
    body = "".join(chr(b) if 32 <= b < 127 and b not in b'"\\' else f"\\{b:02X}" for b in data)
    return f'"{body}"'


def _position(frame: FrameType) -> tuple[int | None, int | None]:
    """The frame's line and column, from a table that is made once for each function of a trace.

    Both `f_lineno` and hashing the code take time in proportion to the function's length.
    """
    trace, code = _current.get(), frame.f_code
    tables = trace.positions if trace else {}
    if id(code) not in tables:
        # Python 3.10 records no columns.
        found: Iterable[tuple[int | None, ...]] = getattr(code, "co_positions", tuple)()
        tables[id(code)] = code, [(line, column) for line, _, column, _ in found]
    table = tables[id(code)][1]
    return table[frame.f_lasti // 2] if table else (frame.f_lineno, None)


def place_of(frame: FrameType) -> Place:
    line, column = _position(frame)
    file, line = frame.f_code.co_filename, line or frame.f_code.co_firstlineno
    if column is None:
        source = linecache.getline(file, line)
        column = len(source) - len(source.lstrip())
    return Place(file, line, column + 1)


def author_frames() -> list[FrameType]:
    """The frames outside the language, from the innermost out to the kernel's function."""
    trace = _current.get()
    frames = []
    frame: FrameType | None = sys._getframe(1)
    while frame and not (trace and id(frame) == trace.caller):
        if not frame.f_code.co_filename.startswith(_LANGUAGE):
            frames.append(frame)
            if trace is None:
                break
        frame = frame.f_back
    return frames


def here() -> Location:
    trace = _current.get()
    return tuple(map(place_of, author_frames())) or (trace.root.location if trace else ())


def _diagnostic(place: Place, severity: str, message: str) -> str:
    text = f"{place.file}:{place.line}:{place.column}: {severity}: {message}"
    source = linecache.getline(place.file, place.line).rstrip()
    return f"{text}\n{source}\n{'^':>{place.column}}" if source else text


def _report(severity: str, message: str, at: Location, *notes: tuple[Location, str]) -> str:
    """A diagnostic in the form that the compiler uses."""
    if not at:
        return f"{severity}: {message}"
    parts = [_diagnostic(at[0], severity, message)]
    parts += [_diagnostic(place, "note", "called from here") for place in at[1:]]
    parts += [_diagnostic(where[0], "note", note) for where, note in notes if where]
    return "\n".join(parts)


def error(message: str, *notes: tuple[Location, str], at: Location | None = None) -> CompileError:
    """An error at the author's current line."""
    return CompileError(_report("error", message, at or here(), *notes))


def warn(message: str, *notes: tuple[Location, str]) -> None:
    """A Python warning at the author's current line, once for each place in a trace."""
    location, warned = here(), current().warned
    if location not in warned:
        warned.add(location)
        text = _report("warning", message, location, *notes)
        # A kernel with open sizes is traced many times. With its registry, Python warns once.
        registry = author_frames()[0].f_globals.setdefault("__warningregistry__", {})
        warnings.warn_explicit(text, UserWarning, *location[0][:2], registry=registry)


class Trace:
    def __init__(self, location: Location, caller: FrameType, open_sizes: OpenSizes) -> None:
        # Only the frame's identity: holding it would keep all its callers' tensors alive.
        self.caller = id(caller)
        self.root = Scope("kernel", location, 1)
        self.scopes = [self.root]
        self.sizes: dict[str, Any] = {}
        """The value of each size: an int, or a scalar if it is dynamic."""
        self.open = open_sizes
        self.loops: list[WorkLoop] = []
        self.written: dict[str, tuple[str, Location]] = {}
        """So far, in the `work` loop that is open."""
        self.facts: list[tuple[Line, str | None]] = []
        """Requirements and hints, which hold for every stage, and the tensor each is about."""
        self.scratch: list[Scratch] = []
        self.names: set[str] = set()
        """Of the arguments and the scratch tensors."""
        self.failure: CompileError | None = None
        """An error found where Python cannot raise one."""
        self.warned: set[Location] = set()
        self.positions: dict[int, tuple[CodeType, list[tuple[int | None, int | None]]]] = {}
        self._names = 0
        self._locations: dict[Location, str] = {}
        self._constants: dict[str, str] = {}

    @property
    def scope(self) -> Scope:
        return self.scopes[-1]

    def fresh_name(self) -> str:
        self._names += 1
        return f"%{self._names}"

    def loc(self, location: Location) -> str:
        return self._locations.setdefault(location, f"loc(#loc{len(self._locations)})")

    def location_aliases(self) -> dict[str, str]:
        def spell(location: Location) -> str:
            file, line, column = location[0]
            text = f"{quote(file)}:{line}:{column}"
            return f"callsite({text} at {spell(location[1:])})" if location[1:] else text

        return {f"#loc{i}": f"loc({spell(at)})" for i, at in enumerate(self._locations)}

    def write(self, text: str, location: Location | None = None) -> Line:
        location = location or here()
        line = Line(f"{'  ' * self.scope.depth}{text} {self.loc(location)}\n", location)
        self.scope.lines.append(line)
        return line

    def constant(self, text: str) -> str:
        """The name of a constant, which is written once, ahead of the loops."""
        if text not in self._constants:
            self._constants[text] = self.fresh_name()
            with self.at_root():
                self.write(f"{self._constants[text]} = arith.constant {text}")
        return self._constants[text]

    def at_root(self) -> AbstractContextManager[None]:
        return self.within(self.root)

    @contextmanager
    def within(self, scope: Scope) -> Iterator[None]:
        """Writes ahead of the regions open inside `scope`, whose text joins it when they close."""
        scopes, self.scopes = self.scopes, self.scopes[: scope.depth]
        try:
            yield
        finally:
            self.scopes = scopes

    @contextmanager
    def active(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)
            for scope in self.scopes:
                scope.closed = True


_current: ContextVar[Trace | None] = ContextVar("gemmc.trace", default=None)


def tracing() -> bool:
    return _current.get() is not None


def current() -> Trace:
    trace = _current.get()
    if trace is None:
        raise error("this works only inside a function decorated with `gemmc.kernel`")
    if trace.failure:
        raise trace.failure
    return trace


def check_visible(scope: Scope, what: str, made: Location) -> None:
    """Refuses something that was made in a region that has ended."""
    if scope in current().scopes:
        return
    if scope.kind == "kernel" or not scope.closed:
        raise error(f"{what} belongs to another trace of a kernel", (made, "it is made here"))
    raise error(
        f"{what} is used outside the {scope.kind} that made it; "
        "to carry a value out, make it a `var` beforehand and `set` it",
        (made, "it is made here"),
    )

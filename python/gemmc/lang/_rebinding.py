"""Finds Python state that the body of a traced loop or conditional changes.

The body runs once, whatever the kernel will do, so a name that it rebinds or a list that it grows
would make the trace differ from the code as read.
"""

from __future__ import annotations

import ast
import dis
import functools
import itertools
import linecache
import operator
from collections import deque
from collections.abc import Iterator, Sequence
from types import CodeType, FrameType, ModuleType
from typing import Any

from . import _trace
from ._tile import Tile

_PLAIN = (int, float, bool, str, bytes, range, slice)
_LEAVES = frozenset([*_PLAIN, Tile, type(None)])
_DEPTH = 4


def _leaves(value: Any, depth: int = _DEPTH) -> Iterator[Any]:
    """What `value` holds, down through containers and the author's objects."""
    parts: Any = None
    if isinstance(value, dict):
        parts = [part for item in value.items() for part in item]
    elif isinstance(value, list | tuple | set | deque):
        parts = value
    elif not (
        callable(value)
        or isinstance(value, ModuleType)
        or type(value).__module__.partition(".")[0] == "gemmc"
    ):
        parts = list(vars(value).values()) if hasattr(value, "__dict__") else None
    if parts is None or depth == 0:
        yield value
        return
    yield len(parts)
    # Every region walks every list in reach, so a long flat one must not cost a call an item.
    if _LEAVES.issuperset(map(type, parts)):
        yield from parts
        return
    for part in parts:
        yield from _leaves(part, depth - 1)


def _same(old: Sequence[Any], new: Sequence[Any]) -> bool:
    if len(old) != len(new):
        return False
    pairs = itertools.compress(zip(old, new, strict=True), map(operator.is_not, old, new))
    return all(type(x) is type(y) and type(x) in _PLAIN and repr(x) == repr(y) for x, y in pairs)


@functools.lru_cache(maxsize=256)
def _loop_counters(code: CodeType) -> frozenset[str]:
    """The names that only `for` statements bind. They carry nothing from one trip to the next."""
    targets, others = set[str](), set[str]()
    pending = 0
    for instruction in dis.get_instructions(code):
        name, value = instruction.opname, instruction.argval
        if name == "FOR_ITER":
            pending = 1
        elif name == "UNPACK_SEQUENCE" and pending:
            pending += value - 1
        elif name.startswith("STORE_"):
            # Python 3.13 fuses a store with the next store or load.
            for stored in value[: name.count("STORE_")] if isinstance(value, tuple) else [value]:
                (targets if pending else others).add(stored)
                pending = max(pending - 1, 0)
    return frozenset(targets - others)


def _state(frame: FrameType) -> dict[str, list[Any]]:
    code, outer = frame.f_code, frame.f_globals
    values = {name: outer[name] for name in code.co_names if name in outer} | dict(frame.f_locals)
    counters = _loop_counters(code)
    return {name: list(_leaves(value)) for name, value in values.items() if name not in counters}


def _is_stale(leaves: Sequence[Any]) -> bool:
    return any(getattr(getattr(leaf, "_scope", None), "closed", False) is True for leaf in leaves)


class Snapshot:
    """The author's names as a region opens."""

    def __init__(self) -> None:
        self._frames = [(frame, _state(frame)) for frame in _trace.author_frames()]

    def check(self, scope: _trace.Scope, items: Sequence[Any]) -> None:
        """Refuses any change, but for names that now hold the loop's own `items`."""
        for frame, before in self._frames:
            after = _state(frame)
            for name, old in before.items():
                new = after.get(name, old)
                if _same(old, new) or _is_stale(old) or any(_same(new, [item]) for item in items):
                    continue
                made = [x._made for x in new if isinstance(x, Tile) and x._scope is scope]
                at = made[0] if made else scope.location
                if len(old) == 1 and hasattr(old[0], "_memref"):
                    advice = f"to store to it, assign to an index, as in `{name}[m, n] = ...`"
                    raise _trace.error(f"`{name}` is a tensor, and is rebound; {advice}", at=at)
                if len(old) == 1 and hasattr(old[0], "_own_edges"):
                    advice = f"change it in place, with `{name}.set(...)` or `{name} += ...`"
                    raise _trace.error(f"`{name}` is a variable, and is rebound; {advice}", at=at)
                raise _trace.error(
                    f"`{name}` is from outside this {scope.kind} and is changed inside it, but "
                    f"Python runs the body only once; use another name, or make `{name}` a `var` "
                    "and change it with `set` or `+=`",
                    *[(scope.location, f"the {scope.kind} starts here")] * bool(made),
                    at=at,
                )


@functools.lru_cache(maxsize=16)
def _with_statements(source: str) -> list[ast.With]:
    try:
        return [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.With)]
    except SyntaxError:
        return []


def _jumps(node: ast.AST, in_loop: bool) -> Iterator[ast.stmt]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.Return) or (
            isinstance(child, ast.Break | ast.Continue) and not in_loop
        ):
            yield child
        elif not isinstance(child, ast.FunctionDef):
            yield from _jumps(child, in_loop or isinstance(child, ast.For | ast.While))


def jump_out_of_with(place: _trace.Place) -> _trace.Place | None:
    """A statement that leaves the `with` block opened at `place`, if its source can be read.

    A context manager cannot tell such an exit from the block's end.
    """
    for node in _with_statements("".join(linecache.getlines(place.file))):
        if node.lineno <= place.line <= (node.items[-1].context_expr.end_lineno or 0):
            for jump in _jumps(node, False):
                return _trace.Place(place.file, jump.lineno, jump.col_offset + 1)
    return None

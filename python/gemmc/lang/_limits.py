"""The padding of a variable, where that depends on the path that the kernel takes.

    v = g.var(g.full(16, 0.0))
    for _ in g.steps(count):
        total += v.sum()        # 16 real elements at first, and afterwards as many as `m` has
        v.set(x[m])

A `Limit` is an i32 scalar that counts the real elements of such a variable. It passes through loops
and conditionals beside the variable's value, and stands in an `Edge` where a block would.

The sum above is traced before the `set` that makes it need a mask. So every variable enters a loop
with a limit on each dimension, and every mask on a limit stands under a constant switch. The switch
is turned on only when a block's padding turns out to reach the limit; otherwise the compiler folds
the mask away.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from .._errors import CompileError
from . import _arithmetic, _padding, _trace
from ._dtypes import boolean, i32
from ._padding import Edge, Edges, Steps
from ._tile import Tile, emit

if TYPE_CHECKING:
    from ._blocks import Block
    from ._variables import Variable

UNLIMITED = 2**31 - 1
_MANY_EDGES = 16


class Limit:
    _is_never_empty = False

    def __init__(self, scalar: Tile, holder: Tile, sources: Sequence[Edge]) -> None:
        self._scalar = scalar
        self._scope = scalar._scope
        self._made = holder._made
        # The depth of the scope that its padding belongs to, as for a block.
        self._depth: int = min(
            max((edge.cut._depth for edge in sources), default=0), holder._scope.depth
        )
        self.is_used = False
        self.is_active = False
        self._switch: Tile | None = None
        self._followers: list[Limit] = []
        self._refusal: CompileError | None = None
        self.follow(sources)

    def _length(self) -> Tile:
        self.is_used = True
        return self._scalar

    def follow(self, sources: Iterable[Edge]) -> None:
        """Notes that the padding of these edges may reach this limit."""
        for edge in sources:
            if is_dormant(edge.cut):
                assert isinstance(edge.cut, Limit)
                edge.cut._followers.append(self)
            else:
                self._activate()

    def _activate(self) -> None:
        waking = [self]
        while waking:
            limit = waking.pop()
            if limit.is_active:
                continue
            if limit._refusal:
                raise limit._refusal
            limit.is_active = True
            if limit._switch is not None and (line := limit._switch._line):
                line.text = line.text.replace("false", "true", 1)
            waking += limit._followers

    def switch(self) -> Tile:
        """A constant that is true if the limit ever becomes active."""
        if self._switch is None:
            with _trace.current().at_root():
                self._switch = emit("arith.constant false", boolean, ())
        return self._switch


def is_dormant(cut: Block | Limit) -> bool:
    """Whether it is a limit that no block's padding has reached so far."""
    return isinstance(cut, Limit) and not cut.is_active


def refuse_if_active(cut: Block | Limit, error: CompileError) -> None:
    """Raises `error` now, or as soon as `cut` is known to stand for some padding."""
    if not isinstance(cut, Limit) or cut.is_active:
        raise error
    cut._refusal = cut._refusal or error


def real_count(edge: Edge) -> int | Tile:
    """What an element's position along the edge must be below."""
    length: int | Tile = edge.cut._length()
    return _arithmetic.greater(length, 0) - edge.offset if edge.offset else length


def _least_count(edges: Sequence[Edge]) -> Tile:
    counts = [real_count(edge) for edge in edges] or [UNLIMITED]
    return _arithmetic.operand(functools.reduce(_arithmetic.lesser, counts))


def condensed(edges: Edges) -> Edges:
    """The same padding in fewer edges, as a long chain of operations would gather ever more."""
    if len(edges) < _MANY_EDGES:
        return edges
    result = [edge for edge in edges if edge.lost]
    groups: dict[tuple[Steps, int], list[Edge]] = {}
    for edge in edges:
        if not edge.lost:
            groups.setdefault((edge.steps, edge.cut._depth), []).append(edge)
    for (steps, _), alike in groups.items():
        if len(alike) > 2:
            least = _least_count(alike)
            alike[:] = [Edge(Limit(least, least, alike), steps)]
        result += alike
    return tuple(result)


class Carried(NamedTuple):
    """A value that a region changes: before it, at its body's start and end, and after it."""

    outside: Tile
    inside: Tile
    final: Tile
    result: str


class Passage:
    """Takes one variable, and its padding, into the current region and out again."""

    def __init__(self, variable: Variable) -> None:
        self._variable = variable
        self._scope = _trace.current().scope
        self._outside = variable._value
        repeats = self._scope.kind == "loop"
        self._result = ""
        self._lost: list[Edge] = []
        self._before = self._by_steps(variable._value._edges)
        self._final: dict[Steps, list[Edge]] = {}
        self._unforeseen: list[Edge] = []
        self._at_start: dict[Steps, Limit] = {}
        self._carried: dict[Steps, Tile] = {}
        self._results: dict[Steps, Tile] = {}
        if repeats and (rank := len(variable.shape)) and not variable._in_flight:
            usual = [_padding.unit_steps(dim, rank) for dim in range(-1, rank)]
            for steps in dict.fromkeys([*usual, *self._before]):
                scalar = Tile(_trace.current().fresh_name(), i32, ())
                self._at_start[steps] = Limit(scalar, variable, self._before.get(steps, ()))
        if repeats:
            edges = self._with_fixed(Edge(limit, s) for s, limit in self._at_start.items())
            variable._value = variable._rebound(_trace.current().fresh_name(), edges)
        self._inside = variable._value

    @property
    def _changes(self) -> bool:
        return self._variable._value is not self._inside

    def _by_steps(self, edges: Edges) -> dict[Steps, list[Edge]]:
        """The edges that can change. One that is lost is only ever refused, so it just stays."""
        groups: dict[Steps, list[Edge]] = {}
        for edge in _padding.computed(edges):
            if edge.lost:
                self._lost.append(edge.forgotten())
            elif edge not in self._variable._own_edges:
                groups.setdefault(edge.steps, []).append(edge)
        return groups

    def _with_fixed(self, edges: Iterable[Edge]) -> Edges:
        return _padding.merged([*self._variable._own_edges, *self._lost, *edges])

    def reach_end(self) -> None:
        """Notes what the body leaves."""
        known = len(self._lost)
        self._final = self._by_steps(self._variable._value._edges)
        self._unforeseen = [edge for edge in self._lost[known:] if edge not in self._lost[:known]]
        for steps, edges in self._final.items():
            limit = self._at_start.get(steps)
            if limit is None:
                self._unforeseen += edges
            else:
                limit.follow(edges)

    def drop_dormant(self) -> None:
        self._lost = [edge for edge in self._lost if not is_dormant(edge.cut)]
        for groups in self._before, self._final:
            for edges in groups.values():
                edges[:] = [edge for edge in edges if not is_dormant(edge.cut)]

    def mark_uses(self) -> None:
        """A limit that reaches another needs a value of its own."""
        for steps, edges in self._final.items():
            for edge in edges:
                if isinstance(edge.cut, Limit) and edge != self._own_start(steps):
                    edge.cut.is_used = True

    def _own_start(self, steps: Steps) -> Edge | None:
        return Edge(self._at_start[steps], steps) if steps in self._at_start else None

    def _after_a_pass(self, steps: Steps) -> list[Edge]:
        """The final edges, with those from before the loop in place of its own limit."""
        before, start = self._before.get(steps, []), self._own_start(steps)
        final = self._final.get(steps, [])
        return [*dict.fromkeys(e for edge in final for e in (before if edge == start else [edge]))]

    def pass_out(self) -> None:
        """Writes, at the end of the body, each limit that has to be passed out of it."""
        if any(limit.is_used for limit in self._at_start.values()):
            for edge in self._unforeseen:
                refuse_if_active(edge.cut, self._too_late(edge))
        for steps in self._all_steps():
            after, limit = self._after_a_pass(steps), self._at_start.get(steps)
            if set(after) == set(self._before.get(steps, [])):
                continue
            if (limit and limit.is_used) or any(e.cut._scope is self._scope for e in after):
                self._carried[steps] = _least_count(self._final.get(steps, []))

    def _all_steps(self) -> list[Steps]:
        return list(dict.fromkeys([*self._at_start, *self._before, *self._final]))

    def _too_late(self, edge: Edge) -> CompileError:
        return _trace.error(
            "this variable gets padding from a `reshape` or `concat` inside a loop that also "
            "reduces it; reshape it where it is used, and not before it is set",
            (edge.cut._made, "the padding comes from here"),
            at=self._variable._made,
        )

    def carried_value(self, renames: dict[str, str]) -> list[Carried]:
        """What turns out not to change is not carried, and gets its old name in `renames`."""
        if not self._changes:
            renames[self._inside._name] = self._outside._name
            return []
        self._result = _trace.current().fresh_name()
        return [Carried(self._outside, self._inside, self._variable._value, self._result)]

    def carried_limits(self, renames: dict[str, str]) -> list[Carried]:
        """As `carried_value`. It writes the limits' first values, ahead of the region."""
        carried, fresh = [], _trace.current().fresh_name
        for steps in self._all_steps():
            limit, before = self._at_start.get(steps), self._before.get(steps, [])
            if steps in self._carried:
                inside = limit._scalar if limit else Tile(fresh(), i32, ())
                result = self._results[steps] = Tile(fresh(), i32, ())
                final = self._carried[steps]
                carried.append(Carried(_least_count(before), inside, final, result._name))
            elif limit and limit.is_used:
                renames[limit._scalar._name] = _least_count(before)._ssa
        return carried

    def leave(self, has_run: Callable[[], bool | Tile]) -> None:
        """Gives the variable its value after the region. `has_run` says if the body ran at all."""
        variable = self._variable
        variable._reach = self._scope.depth - 1
        if self._changes:
            variable._value = variable._rebound(self._result, self._edges_after(has_run))
        else:
            variable._value = self._outside

    def _edges_after(self, has_run: Callable[[], bool | Tile]) -> Edges:
        edges: list[Edge] = []
        for steps in self._all_steps():
            before, after = self._before.get(steps, []), self._after_a_pass(steps)
            scalar = self._results.get(steps)
            if scalar is None:
                ran = set(before) == set(after) or has_run()
                if isinstance(ran, bool):
                    edges += after if ran else before
                    continue
                scalar = _arithmetic.where(ran, _least_count(after), _least_count(before))
            edges.append(Edge(Limit(scalar, self._variable, [*before, *after]), steps))
        return self._with_fixed(edges)


def settle(passages: Sequence[Passage], *, is_final: bool) -> None:
    """Ends a body. Limits flow between variables, so each step is taken for all before the next.

    `is_final` says that no loop lies around this one, so that a dormant limit will stay so.
    """
    for passage in passages:
        passage.reach_end()
    for passage in passages:
        if is_final:
            passage.drop_dormant()
        passage.mark_uses()
    for passage in passages:
        passage.pass_out()

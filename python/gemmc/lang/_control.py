"""Loops and conditionals that run on the GPU. Python runs each body once, to trace it."""

from __future__ import annotations

import dis
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from .._errors import ArgumentError, CompileError
from . import _arithmetic, _shapes, _trace
from ._blocks import Range, make_range
from ._dtypes import i32
from ._limits import UNLIMITED, Carried, settle
from ._open import Accepted, Auto
from ._rebinding import Snapshot, jump_out_of_with
from ._schedule import Schedule
from ._tile import Tile

# As many launches as a plan can have.
MAX_WORK_LOOPS = 64


class _Region:
    """An open body, and the variables from outside that it may change."""

    def __init__(self, kind: str) -> None:
        self.trace = trace = _trace.current()
        self.snapshot = Snapshot()
        self.scope = _trace.Scope(kind, _trace.here(), trace.scope.depth + 1)
        trace.scopes.append(self.scope)
        self.carried: list[Carried] = []
        """The changed variables' values, and then their limits."""

    def index(self) -> Tile:
        index = Tile(self.trace.fresh_name(), i32, ())
        index._is_natural, index._loops = True, frozenset([index._name])
        return index

    def yielding(self, values: Sequence[Tile]) -> str:
        names, types = ", ".join(v._name for v in values), ", ".join(v._type for v in values)
        indent, location = "  " * self.scope.depth, self.trace.loc(self.scope.location)
        return f"{indent}scf.yield {names} : {types} {location}\n" if values else ""

    def close(self, items: Sequence[Any] = (), first: Sequence[Tile] = ()) -> str:
        """Ends the body, and returns its text in braces. It yields `first` before the variables."""
        trace = _trace.current()
        if trace.scope is not self.scope:
            raise unfinished(trace.scope)
        self.snapshot.check(self.scope, items)
        passages = self.scope.passages
        passages.sort(key=lambda passage: passage._variable._number)
        loops = [scope for scope in trace.scopes if scope.kind == "loop"]
        settle(passages, is_final=loops == [self.scope])
        trace.scopes.pop().closed = True
        names: dict[str, str] = {}
        self.carried = [value for passage in passages for value in passage.carried_value(names)]
        self.carried += [value for passage in passages for value in passage.carried_limits(names)]
        body = self.scope.text() + self.yielding([*first, *(v.final for v in self.carried)])
        return self.braced(re.sub(r"%\d+", lambda name: names.get(name[0], name[0]), body))

    def braced(self, body: str) -> str:
        return f"{{\n{body}{'  ' * (self.scope.depth - 1)}}}"

    def result_types(self) -> str:
        types = ", ".join(value.outside._type for value in self.carried)
        return f" -> ({types})" if types else ""

    def write(
        self,
        operation: str,
        has_run: Callable[[], bool | Tile] = lambda: True,
        first: Sequence[str] = (),
    ) -> None:
        """Writes the operation, whose results are `first` and the new values of what is carried."""
        results = ", ".join([*first, *(value.result for value in self.carried)])
        text = f"{results} = {operation}" if results else operation
        self.line = self.trace.write(text, self.scope.location)
        for passage in self.scope.passages:
            passage.leave(has_run)

    def visit(self, item: Any) -> Iterator[Any]:
        try:
            yield item
        except GeneratorExit:
            # Python drops an exception raised here, so the next traced operation raises it.
            self.trace.failure = self.trace.failure or unfinished(self.scope)
            raise


def unfinished(scope: _trace.Scope) -> CompileError:
    if scope.repeat:
        return _trace.error(
            "`holds` must be the whole test of a `while` statement, which no `break` or `return` "
            "leaves; join conditions with `&` and `|`, and for a branch use `when`",
            at=scope.location,
        )
    return _trace.error(
        f"this {scope.kind} is left before its end, as by `break` or `return`; "
        "give it the right bounds, or put its body under `when`",
        at=scope.location,
    )


class _Loop:
    def __init__(self, run: Callable[[], Iterator[Any]]) -> None:
        self._run = run

    def __iter__(self) -> Iterator[Any]:
        frame = sys._getframe(1)
        # Under `enumerate` or `zip`, the one traced trip would pass for all of them.
        if "ITER" not in dis.opname[frame.f_code.co_code[frame.f_lasti]]:
            raise _trace.error(
                "a traced loop must stand alone in a `for` statement; "
                "a block's number is its `.index`"
            )
        return self._run()


def _name(value: Any) -> str:
    return _arithmetic.operand(value)._ssa


def work(*axes: Any, schedule: Schedule | None = None) -> _Loop:
    """A loop over independent items, which are spread over the GPU and run in any order.

    ```python
    for batch, m, n in g.work(B, g.blocks(M), g.blocks(N)):
        out[batch, m, n] = x[batch, m, n] + bias[n]
    ```

    A kernel stores only inside such a loop. It may have up to 64, its *stages*, which run in order:

    - Each stage computes again the scalars that it needs from outside the loops. A load there is
      refused if a stage writes that tensor between the load and its use.
    - Each stage has its own open sizes. A constant that several stages depend on is chosen for the
      first that has a dot, or else for the first.
    - Each stage starts while the previous one ends. One with a dot loads early whatever the
      previous stage does not write, as if it were `constant`; the explanation lists those tensors.
      `launch_after_wait=False` in the previous stage's schedule prevents that. The first stage
      loads early only what is marked `constant`.

    Args:
        axes: Each is `blocks(...)`, which gives a block, or a count, which gives an integer.
        schedule: Its fields replace the kernel's, for this loop alone.
    """
    if schedule is not None and not isinstance(schedule, Schedule):
        raise _trace.error(f"`schedule` must be a gemmc.Schedule, not {schedule!r}")
    ranges = [axis if isinstance(axis, Range) else make_range(0, axis, None) for axis in axes]

    def run() -> Iterator[Any]:
        trace = _trace.current()
        if len(trace.loops) == MAX_WORK_LOOPS:
            raise _trace.error(f"a kernel may have at most {MAX_WORK_LOOPS} `work` loops")
        if trace.scope is not trace.root or not ranges:
            raise _trace.error("`work` needs an axis, and must be the outermost traced loop")
        trace.written = {}
        counts = ", ".join(_name(axis.count()) for axis in ranges)
        region = _Region("work loop")
        indices = [region.index() for _ in ranges]
        items = [axis.item(index) for axis, index in zip(ranges, indices, strict=True)]
        yield from region.visit(tuple(items) if len(items) > 1 else items[0])
        names = ", ".join(index._name for index in indices)
        region.write(f"tile.work ({names}) in ({counts}) {region.close(items)}")
        trace.loops.append(_trace.WorkLoop(region.line, schedule, trace.written))
        if len(trace.loops) == trace.open.loops:
            raise Accepted

    return _Loop(run)


def steps(stop: Any, size: Any = None, *, start: Any = 0) -> _Loop:
    """A loop that runs in order, within one item of work. Its loads are fetched ahead.

    Python runs the body once, so only a `var` or an `accumulator` carries a value round the loop.

    ```python
    for k in g.steps(K, g.auto):
        acc += g.dot(a[m, k], b[n, k].T)
    ```

    Args:
        stop: Where the last block is cut short. It may be loaded from memory, as may `start`.
        size: The size of each block, or `auto`. If left out, the loop is over integers.
        start: The first coordinate.
    """
    # A Python loop may unroll this line many times. One open size then serves every copy.
    line = tuple((frame.f_code, frame.f_lasti) for frame in _trace.author_frames())
    axis = make_range(start, stop, size, shared_by=(line, size) if isinstance(size, Auto) else None)

    def run() -> Iterator[Any]:
        count = axis.count()
        bounds = f"{_name(0)} to {_name(count)} step {_name(1)}"
        region = _Region("loop")
        index = region.index()
        item = axis.item(index)
        yield from region.visit(item)
        body = region.close([item])
        carried = ", ".join(f"{v.inside._name} = {v.outside._name}" for v in region.carried)
        arguments = carried and f" iter_args({carried}){region.result_types()}"
        region.write(f"scf.for {index._name} = {bounds}{arguments} : i32 {body}", lambda: count > 0)

    return _Loop(run)


def _scalar_condition(condition: Any, user: str, advice: str) -> Tile:
    mask = _arithmetic.operand(_shapes.scalar_if_single(_arithmetic.condition(condition)))
    if mask.shape:
        raise _trace.error(f"`{user}` takes a scalar condition; for a tile, {advice}")
    return mask


def holds(condition: Any) -> bool:
    """`while holds(condition):` repeats its body for as long as a scalar condition holds.

    The body must change a variable.
    """
    # Python evaluates the test before and after the body, which thus opens and closes the loop.
    trace = _trace.current()
    mask = _scalar_condition(condition, "holds", "reduce it first, as in `(x > 0).sum() > 0`")
    ending = trace.scope.repeat
    if ending is not None and trace.scope.location == _trace.here():
        ending(mask)
        return False
    entering, region = mask._ssa, _Region("loop")

    def end(again: Tile) -> None:
        body = region.close(first=[again])
        if not region.carried:
            raise _trace.error(
                "this loop changes no variable, so it would never end once it began; make what it "
                "tests a `var`, and change that with `set` or `+=`"
            )
        index, going, result = (trace.fresh_name() for _ in range(3))
        inside = [going, *(value.inside._name for value in region.carried)]
        outside = [entering, *(value.outside._name for value in region.carried)]
        types = ", ".join(["i1", *(value.outside._type for value in region.carried)])
        passed, at = ", ".join(trace.fresh_name() for _ in inside), trace.loc(_trace.here())
        indent = "  " * region.scope.depth
        unchanged = region.braced(f"{indent}scf.yield {', '.join(inside)} : {types} {at}\n")
        guarded = region.braced(
            f"{indent}{passed} = scf.if {going} -> ({types}) {body} else {unchanged} {at}\n"
            f"{indent}scf.yield {passed} : {types} {at}\n"
        )
        carried = ", ".join(f"{x} = {y}" for x, y in zip(inside, outside, strict=True))
        region.write(
            f"scf.for {index} = {_name(0)} to {_name(UNLIMITED)} step {_name(1)} "
            f"iter_args({carried}) -> ({types}) : i32 {guarded} {{tile.while}}",
            lambda: mask,
            first=[result],
        )

    region.scope.repeat = end
    return True


class when:
    """`with when(condition):` runs its body only if a scalar condition holds at run time.

    Only a variable carries a value out of the body. To choose between elements, use `where`.
    """

    __module__ = "gemmc"

    def __init__(self, condition: Any) -> None:
        self._condition = _scalar_condition(condition, "when", "use `where`")

    def __bool__(self) -> bool:
        raise _trace.error("write `with when(...):`, not `if`")

    def __enter__(self) -> None:
        if jump := jump_out_of_with(_trace.place_of(sys._getframe(1))):
            raise _trace.error(
                "`break`, `continue` and `return` cannot stand under `when`, as Python would "
                "always take them; put what they skip under the opposite condition",
                at=(jump, *_trace.here()[1:]),
            )
        self._name = self._condition._ssa
        self._region = _Region("conditional")

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        region = self._region
        if failure is not None:
            region.trace.failure = region.trace.failure or unfinished(region.scope)
            return
        body = region.close()
        if region.carried:
            unchanged = region.yielding([value.outside for value in region.carried])
            body += f" else {region.braced(unchanged)}"
        region.write(f"scf.if {self._name}{region.result_types()} {body}", lambda: self._condition)


def require(condition: Any, message: str, argument: str | None = None) -> None:
    """Refuses, before any launch, a call in which a condition on sizes and scalars is false.

    It stands before the `work` loop. The `ArgumentError` has the name of `argument`, if given, and
    then the message.
    """
    trace = _trace.current()
    holds = _arithmetic.condition(condition)
    if not isinstance(holds, Tile):
        if not holds:
            raise ArgumentError(f"`{argument}` {message}" if argument else message)
        return
    if holds._formula is None or trace.scope is not trace.root:
        raise _trace.error("`require` stands before `work`, and tests sizes and scalar arguments")
    subject = f" for {_trace.quote(argument)}" if argument else ""
    line = trace.write(f"tile.require {holds._ssa}, {_trace.quote(message)}{subject}")
    trace.facts.append((line, argument))

"""What every op has in common: its checks, its one cache of calls, and its face to PyTorch.

An op is three functions:

- the public one, whose signature is also the schema of its custom op;
- `results`, which allocates what the op returns, for real calls and for PyTorch's fake tensors;
- `plan`, which checks a kind of call that the op has not seen, and says what to launch for it.

    def add(x, y, *, out=None, num_sms=None):
        out = _results(x) if out is None else out
        call = bind(*(arguments := (x, y, out)))
        OP.plan(call, arguments, (num_sms,)).launch(call, num_sms)
        return out

    OP = Op(add, _plan, _results)
"""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Generic, Protocol, TypeVar, cast

from .. import runtime
from .._errors import ArgumentError
from ..jit import _target
from ..jit._kernel import Kernel, remember
from ..lang._schedule import Schedule, count_in
from ..lang._signature import Signature
from ..runtime import Call, Device, bind
from ..runtime._eager import mark_written, needs_dispatcher

_Function = TypeVar("_Function", bound=Callable[..., Any])
_Plan = TypeVar("_Plan")

_targets = _target.active.get


class Op(Generic[_Plan]):
    """`plan` takes a call, the values that it binds, and then the options.

    The parameters of `results` are named after those of `function` that it needs. It may read only
    their shapes, and must not branch on a size, which a tracer may be keeping symbolic.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        plan: Callable[..., _Plan],
        results: Callable[..., Any] = lambda: None,
    ) -> None:
        self.function, self.results = function, results
        self._make_plan = plan
        self._plans: dict[Hashable, _Plan] = {}

    def plan(self, call: Call, arguments: Sequence[Any], options: tuple[Any, ...]) -> _Plan:
        """The plan for every call with these options and the same sizes, dtypes and layouts."""
        try:
            return self._plans[call.key, options, _targets()]
        except (KeyError, TypeError):
            pass
        key = call.key, tuple(tuple(x) if type(x) is list else x for x in options), _targets()
        try:
            plan = self._plans.get(key)
        except TypeError:
            return self._make_plan(call, arguments, *options)
        if plan is None:
            plan = remember(self._plans, key, self._make_plan(call, arguments, *options))
        return plan


def traceable(function: _Function) -> _Function:
    """An op's public function, which a tracer sees as the custom op of the same name."""
    name, modules = function.__name__, sys.modules
    first = next(iter(inspect.signature(function).parameters))

    @functools.wraps(function)
    def op(*arguments: Any, **keywords: Any) -> Any:
        if (torch := modules.get("torch")) is None:
            return function(*arguments, **keywords)
        if needs_dispatcher(torch, arguments[0] if arguments else keywords.get(first)):
            # A tracer runs an import for real, so this registers the ops in time.
            from ._torch import OPS

            return OPS[name](*arguments, **keywords)
        result = function(*arguments, **keywords)
        if "out" in keywords:
            mark_written(torch, keywords["out"])
        return result

    return cast(_Function, op)


def checked_sms(num_sms: Any) -> int | None:
    return None if num_sms is None else count_in("num_sms", num_sms, 1, sys.maxsize)


def as_matrix(x: Any, shape: str = "[T, H]") -> Any:
    """An op's argument `x` as something with a `.shape` and a `.dtype`, to allocate results by."""
    if hasattr(x, "new_empty") and x.ndim == 2:
        return x
    described = bind(x).arguments[0]
    if described.kind != "tensor" or len(described.shape) != 2:
        found = f", but is {described.dtype}" if described.kind == "other" else ""
        raise ArgumentError(f"`x` must be a tensor of shape {shape}{found}")
    return runtime.view_of(x)


def check(signature: Signature, call: Call) -> Device:
    """Refuses a bad call before any of its kernels runs. Returns where its tensors are."""
    signature.specialise(call.arguments, {})
    return runtime.device_of(call, signature.names)


class Launchable(Protocol):
    """The plan of an op that is one kernel."""

    def launch(self, call: Call, num_sms: int | None, /) -> None: ...


class _Nothing:
    def launch(self, call: Call, num_sms: int | None, /) -> None:
        pass


NOTHING: Launchable = _Nothing()
"""For a call whose result is empty."""


def prepare(
    kernel: Kernel,
    call: Call,
    arguments: Sequence[Any],
    constants: Mapping[str, Any],
    num_sms: int | None,
    *,
    schedule: Schedule | None = None,
) -> runtime.Kernel:
    """`kernel`, compiled for `call`, which binds `arguments`."""
    return kernel._prepared(call, arguments, constants, schedule, num_sms).loaded


class Launcher:
    """Launches the kernels of one plan: `launch(kernel, *arguments, **constants)`.

    Within a plan each kernel always gets the same constants and schedule, so they are read only
    at its first launch. That makes this cheaper than calling the kernel.
    """

    def __init__(self, num_sms: int | None) -> None:
        self._num_sms = num_sms
        self._kernels: dict[tuple[Kernel, bytes], runtime.Kernel] = {}

    def __call__(
        self, kernel: Kernel, /, *arguments: Any, schedule: Schedule | None = None, **constants: Any
    ) -> None:
        call = bind(*arguments)
        # Results and scratch are not in the plan's key, and each framework lays them out its way.
        key = kernel, call.key
        if (loaded := self._kernels.get(key)) is None:
            loaded = prepare(kernel, call, arguments, constants, self._num_sms, schedule=schedule)
            self._kernels[key] = loaded
        loaded.launch(call, self._num_sms)

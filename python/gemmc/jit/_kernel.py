"""The `kernel` decorator: specialising, compiling and launching."""

from __future__ import annotations

import functools
import json
import sys
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar, cast, overload

from .. import compiler, runtime
from .._errors import ArgumentError
from ..lang import _trace
from ..lang._dtypes import Annotation
from ..lang._function import trace_function
from ..lang._schedule import Schedule, count_in
from ..lang._signature import Form, Signature, stand_in
from ..runtime import HOST, Device
from ..runtime._eager import mark_written, refuse_tracers
from . import _target, _timeline

_CACHE_ENTRIES = 8192

_Value = TypeVar("_Value")


def remember(cache: dict[Any, _Value], key: Hashable, value: _Value) -> _Value:
    """Adds to a cache of bounded size. Emptying it is safe under threads, and costs one lookup."""
    if len(cache) >= _CACHE_ENTRIES:
        cache.clear()
    cache[key] = value
    return value


def _identity(value: Any) -> Any:
    """Tells apart constants that Python calls equal, such as 1, 1.0 and True."""
    if isinstance(value, tuple):
        return type(value), tuple(map(_identity, value))
    return type(value), repr(value) if isinstance(value, float) else value


def _constants_key(constants: Mapping[str, Any]) -> Hashable:
    for name, value in constants.items():
        try:
            hash(value)
        except TypeError:
            raise ArgumentError(f"the constant `{name}` must be hashable, not {value!r}") from None
    return tuple([(name, _identity(value)) for name, value in constants.items()])


@dataclass(frozen=True)
class Compiled:
    """What the compiler made of a kernel."""

    mlir: str = field(repr=False)
    ptx: str = field(repr=False)
    cubin: bytes | None = field(repr=False)
    """None where there is no ptxas."""
    plan: dict[str, Any] = field(repr=False)
    explanation: str = field(repr=False)
    """Each choice that the compiler made, and why."""


class Prepared(NamedTuple):
    """A compiled kernel, and the positions of the arguments that it writes."""

    loaded: runtime.Kernel
    written: tuple[int, ...]

    def launch(self, call: runtime.Call, arguments: Sequence[Any], num_sms: int | None) -> None:
        self.loaded.launch(call, num_sms)
        if torch := sys.modules.get("torch"):
            for position in self.written:
                mark_written(torch, arguments[position])


class Kernel:
    """A function that is traced and compiled for each kind of call, and runs on the GPU."""

    __module__ = "gemmc"

    def __init__(self, function: Callable[..., Any], schedule: Schedule | None = None) -> None:
        self._function = function
        self._signature = Signature(function)
        self._schedule = Schedule()
        self._schedule = self._checked(schedule)
        self._calls: dict[Hashable, Prepared] = {}
        self._variants: dict[Hashable, runtime.Kernel] = {}
        functools.update_wrapper(self, function, updated=())

    def __repr__(self) -> str:
        return f"<gemmc.Kernel {self._signature.name}>"

    def __call__(
        self,
        /,
        *arguments: Any,
        schedule: Schedule | None = None,
        num_sms: int | None = None,
        **keywords: Any,
    ) -> None:
        """Launches on the tensors' device and the current stream, using at most `num_sms` SMs.

        Other keywords set the kernel's constants. `schedule` replaces the decorator's.
        """
        if _trace.tracing():
            raise _trace.error("a kernel cannot launch another; share code in a plain function")
        names = self._signature.names
        if len(arguments) != len(names) or not keywords.keys().isdisjoint(names):
            arguments, keywords = self._split(arguments, keywords)
        if schedule is not None:
            self._checked(schedule)
        if num_sms is not None and type(num_sms) is not int:
            num_sms = count_in("num_sms", num_sms, 1, sys.maxsize)
        call = self._bind(arguments)
        key = (
            call.key,
            (keywords and _constants_key(keywords)) or (),
            schedule,
            num_sms,
            _target.active.get(),
        )
        prepared = self._calls.get(key)
        if prepared is None:
            prepared = self._prepared(call, arguments, keywords, schedule, num_sms)
            remember(self._calls, key, prepared)
        prepared.launch(call, arguments, num_sms)

    def mlir(self, /, *arguments: Any, schedule: Schedule | None = None, **keywords: Any) -> str:
        """The tile IR for such a call. A tensor may be a stand-in, such as `bf16[64, 128]`."""
        return self._describe(arguments, schedule, keywords)[0]

    def compile(
        self, /, *arguments: Any, schedule: Schedule | None = None, **keywords: Any
    ) -> Compiled:
        """Compiles for such a call, without launching. It needs no GPU, and takes stand-ins."""
        source, device = self._describe(arguments, schedule, keywords)
        bundle = compiler.compile_for(source, _target.restricted(device))
        return Compiled(source, bundle.ptx, bundle.cubin, json.loads(bundle.plan), bundle.explain)

    def _bind(self, arguments: Sequence[Any]) -> runtime.Call:
        """The arguments of a launch that PyTorch does not see."""
        if torch := sys.modules.get("torch"):
            refuse_tracers(torch, self._signature.name, arguments)
        return runtime.bind(*arguments)

    def _split(
        self, arguments: Sequence[Any], keywords: Mapping[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The run-time arguments in order, and the constants that the caller set."""
        constants = self._signature.constants
        values = self._signature.bind(arguments, {**dict.fromkeys(constants), **keywords})[0]
        return tuple(values), {name: keywords[name] for name in constants if name in keywords}

    def _prepared(
        self,
        call: runtime.Call,
        arguments: Sequence[Any],
        constants: Mapping[str, Any],
        schedule: Schedule | None,
        num_sms: int | None,
    ) -> Prepared:
        """What to launch for every call with the key of `call`, which binds `arguments`."""
        loaded = self._prepare(call, arguments, constants, self._checked(schedule), num_sms)
        return Prepared(loaded, runtime.written_by(loaded, self._signature.names))

    def _prepare(
        self,
        call: runtime.Call,
        arguments: Sequence[Any],
        keywords: Mapping[str, Any],
        schedule: Schedule,
        num_sms: int | None,
    ) -> runtime.Kernel:
        """The kernel for a call not seen before. `keywords` holds only constants."""
        constants = self._signature.bind(arguments, keywords)[1]
        forms = self._signature.specialise(call.arguments, constants)
        device = _target.restricted(runtime.device_of(call, self._signature.names))
        return self._load(forms, constants, schedule, device)

    def _checked(self, schedule: Any) -> Schedule:
        if schedule is not None and not isinstance(schedule, Schedule):
            raise ArgumentError(f"`schedule` must be a gemmc.Schedule, not {schedule!r}")
        return schedule or self._schedule

    def _describe(
        self, arguments: Sequence[Any], schedule: Schedule | None, keywords: Mapping[str, Any]
    ) -> tuple[str, Device]:
        values, constants = self._signature.bind(arguments, keywords)
        described = [
            stand_in(value, name)
            if isinstance(value, Annotation)
            else runtime.bind(value).arguments[0]
            for name, value in zip(self._signature.names, values, strict=True)
        ]
        forms = self._signature.specialise(described, constants)
        gpus = [tensor.device for tensor in described if tensor.device != HOST]
        device = runtime.gpu(gpus[0]) if gpus else _target.OFFLINE
        return self._trace(forms, constants, self._checked(schedule)), device

    def _trace(
        self, forms: Sequence[Form], constants: Mapping[str, Any], schedule: Schedule
    ) -> str:
        return trace_function(self._function, self._signature, forms, constants, schedule)

    def _load(
        self,
        forms: Sequence[Form],
        constants: Mapping[str, Any],
        schedule: Schedule,
        device: Device,
    ) -> runtime.Kernel:
        """The compiled kernel, which is traced only the first time."""
        recorded = _timeline.current.get() is not None
        key = (tuple(forms), _constants_key(constants), schedule, device, recorded)
        if (kernel := self._variants.get(key)) is not None:
            return kernel
        if recorded:
            source = _timeline.trace_recorded(
                self._function, self._signature, forms, constants, schedule
            )
            bundle = compiler.compile_for(source, device)
            kernel = cast(runtime.Kernel, _timeline.RecordedKernel(bundle))
        else:
            source = self._trace(forms, constants, schedule)
            kernel = runtime.load(compiler.compile_for(source, device))
        return remember(self._variants, key, kernel)


@overload
def kernel(function: Callable[..., Any], /) -> Kernel: ...
@overload
def kernel(*, schedule: Schedule | None = None) -> Callable[[Callable[..., Any]], Kernel]: ...
def kernel(
    function: Callable[..., Any] | None = None, /, *, schedule: Schedule | None = None
) -> Any:
    """Makes a function into a Kernel.

    Positional arguments are annotated as tensors or scalars. Keyword-only ones are constants.
    """
    if function is None:
        return functools.partial(Kernel, schedule=schedule)
    return Kernel(function, schedule)

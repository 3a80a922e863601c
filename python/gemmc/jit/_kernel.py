"""The `kernel` decorator: specialising, compiling and launching."""

from __future__ import annotations

import functools
import itertools
import json
import os
import sys
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeVar, cast, overload

from .. import compiler, runtime
from .._errors import ArgumentError, CompileError, Refusal
from ..lang import _trace
from ..lang._dtypes import Annotation
from ..lang._layouts import MAX_ALIGNMENT, Layout
from ..lang._schedule import Schedule, count_in
from ..lang._signature import Form, Signature, stand_in
from ..lang._sizes import evaluate, symbols
from ..runtime import HOST, Argument, Device
from ..runtime._eager import mark_written, refuse_tracers
from . import _precompiling, _target, _timeline
from ._chain import Chain
from ._driver import compile_checked
from ._selection import Point, Selection, point_of
from ._source import Choice, Source

_CACHE_ENTRIES = 8192
_OPTIONS = ("num_sms", "batch_invariant")
# Between them these give a stride every alignment. A dimension of 1 can hide a tensor's layout.
_SAMPLE_SIZES = (32, 17, 18, 20, 24, 1)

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
    """What `Kernel.compile` made of a kernel, for one kind of call."""

    mlir: str = field(repr=False)
    """The traced kernel, in the `tile` dialect, as `gemm-opt` takes it."""
    ptx: str = field(repr=False)
    """PTX for sm_90a, with the kernel's source lines."""
    cubin: bytes | None = field(repr=False)
    """The machine code; None where there is no ptxas."""
    plan: dict[str, Any] = field(repr=False)
    """The launch plan: the checks on a call, and each launch's grid and parameters."""
    explanation: str = field(repr=False)
    """Each choice that the compiler made, and why."""
    _selection: Selection | Chain | None = field(default=None, repr=False, compare=False)
    """None if the kernel is one stage that states its sizes."""
    _point: Point | None = field(default=None, repr=False, compare=False)


class Prepared(NamedTuple):
    """A compiled kernel, and the positions of the arguments that it writes."""

    loaded: runtime.Kernel
    written: tuple[int, ...]
    pick: Callable[[Sequence[Any]], runtime.Kernel] | None = None
    """Where the choice depends on scalar arguments, which are no part of a call's key."""

    def launch(self, call: runtime.Call, arguments: Sequence[Any], num_sms: int | None) -> None:
        (self.pick(arguments) if self.pick else self.loaded).launch(call, num_sms)
        if torch := sys.modules.get("torch"):
            for position in self.written:
                mark_written(torch, arguments[position])


class _Request(NamedTuple):
    """A call whose arguments are checked."""

    source: Source
    device: Device
    point: Point
    num_sms: int | None
    batch_invariant: bool


class Kernel:
    """A function that is traced and compiled for each kind of call, and runs on the GPU.

    It is compiled once for each combination of constants, schedule, target, dtypes, sizes that are
    not dynamic, strides, and alignment up to 16 bytes. A stride that steps over a dynamic dimension
    is read at run time. Globals that the function reads are taken as fixed.
    """

    __module__ = "gemmc"

    def __init__(self, function: Callable[..., Any], schedule: Schedule | None = None) -> None:
        self._function = function
        self._signature = Signature(function)
        self._schedule = Schedule()
        self._schedule = self._checked(schedule)
        self._calls: dict[Hashable, Prepared] = {}
        self._sources: dict[Hashable, Source] = {}
        self._selections: dict[Hashable, Selection] = {}
        self._chains: dict[Hashable, Chain] = {}
        self._variants: dict[Hashable, runtime.Kernel] = {}
        self._misfits: dict[Hashable, tuple[str, Refusal]] = {}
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

        Other keywords set the kernel's constants. `schedule` replaces the decorator's. Open sizes
        are chosen for `num_sms`. With `batch_invariant=True`, they are chosen so that no result's
        bits depend on a dynamic size, which rules out a split of K.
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
        """The tile IR for such a call. A tensor may be a stand-in, such as `bf16[64, 128]`.

        It only traces. Each `work` loop gives one function, with `// -----` between them, and
        `gemm-opt` compiles one at a time.
        """
        request = self._describe(arguments, schedule, keywords)
        if request.source.is_chain:
            return self._chain(request).trace(request.point)
        if not request.source.is_open:
            return request.source.probes[0].text
        return request.source.trace(self._selection(request).choose(request.point))

    def compile(
        self, /, *arguments: Any, schedule: Schedule | None = None, **keywords: Any
    ) -> Compiled:
        """Compiles for such a call, without launching. It needs no GPU, and takes stand-ins."""
        request = self._describe(arguments, schedule, keywords)
        if request.source.is_chain:
            chain = self._chain(request)
            mlir, bundle = chain.build(request.point)
            explanation = chain.explain(request.point) + bundle.explain
            plan = json.loads(bundle.plan)
            return Compiled(mlir, bundle.ptx, bundle.cubin, plan, explanation, chain, request.point)
        selection = self._selection(request)
        if not request.source.is_open:
            mlir = request.source.probes[0].text
            bundle = compiler.compile_for(mlir, request.device)
            explanation = bundle.explain + selection.explain(request.point)
            return Compiled(mlir, bundle.ptx, bundle.cubin, json.loads(bundle.plan), explanation)
        _, mlir, bundle, _ = selection.build(selection.short_list.look_up(request.point))
        explanation, plan = (
            selection.explain(request.point) + bundle.explain,
            json.loads(bundle.plan),
        )
        return Compiled(mlir, bundle.ptx, bundle.cubin, plan, explanation, selection, request.point)

    def choose(
        self, /, *arguments: Any, schedule: Schedule | None = None, **keywords: Any
    ) -> dict[str, Any]:
        """The compiler's choice for each constant that lists its values with `auto`.

        It compiles nothing, and takes stand-ins. It serves a size that several kernels must agree
        on: ask the one that takes longest, and then give each the answer.
        """
        request = self._describe(arguments, schedule, keywords)
        if request.source.is_chain:
            return dict(self._chain(request).choose_constants(request.point))
        if not request.source.is_open:
            return {}
        return dict(self._selection(request).choose(request.point).constants)

    def precompile(
        self,
        /,
        *arguments: Any,
        schedule: Schedule | None = None,
        device: int | None = None,
        **keywords: Any,
    ) -> None:
        """Builds, in parallel, every kernel that such calls can need, whatever their dynamic sizes.

        A stand-in may hold dynamic sizes, as `f32[56, M].T` does; each alignment that its strides
        can have is then covered. `device` is a GPU's index, by default the current one. With no
        GPU, this fills the disk cache.
        """
        self._precompile([arguments], schedule, device, keywords)

    def _precompile(
        self,
        calls: Iterable[Sequence[Any]],
        schedule: Schedule | None,
        index: int | None,
        keywords: Mapping[str, Any],
    ) -> None:
        card, is_gpu = _target.default_device(index)
        requests: dict[Source, _Request] = {}
        for arguments, size in itertools.product(calls, _SAMPLE_SIZES):
            sized = [_with_sizes(value, size) for value in arguments]
            named = {name: _with_sizes(value, size) for name, value in keywords.items()}
            request = self._describe(sized, schedule, named, card)
            requests.setdefault(request.source, request)

        def list_jobs(request: _Request) -> list[tuple[_Request, int | None]]:
            if request.source.is_chain:
                points = self._chain(request).tabulate(request.point).points
                return [(request._replace(point=point), None) for point in points]
            if not request.source.is_open:
                return [(request, None)]
            short_list = self._selection(request).short_list
            # A layout that only a size of 1 has needs only that size's kernel.
            if [request.point[name] for name in short_list.limits] == [1]:
                return [(request, short_list.look_up(request.point))]
            return [(request, entry) for entry in range(len(short_list.choices))]

        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            jobs = itertools.chain.from_iterable(pool.map(list_jobs, requests.values()))
            kernels = list(pool.map(lambda job: self._load(*job), jobs))
        for loaded in kernels if is_gpu else ():
            loaded.load(card.ordinal)

    def _bind(self, arguments: Sequence[Any]) -> runtime.Call:
        """The arguments of a launch that PyTorch does not see."""
        if torch := sys.modules.get("torch"):
            refuse_tracers(torch, self._signature.name, arguments)
        return runtime.bind(*arguments)

    def _split(
        self, arguments: Sequence[Any], keywords: Mapping[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The run-time arguments in order, and the other keywords that the caller set."""
        own, names = self._without_options(keywords), self._signature.names
        values = self._signature.bind(
            arguments, {**dict.fromkeys(self._signature.constants), **own}
        )[0]
        return tuple(values), {name: v for name, v in keywords.items() if name not in names}

    def _without_options(self, keywords: Mapping[str, Any]) -> dict[str, Any]:
        """The keywords for the function, which may have a parameter with an option's name."""
        parameters = self._signature.python.parameters
        return {n: v for n, v in keywords.items() if n not in _OPTIONS or n in parameters}

    def _checked(self, schedule: Any) -> Schedule:
        if schedule is not None and not isinstance(schedule, Schedule):
            raise ArgumentError(f"`schedule` must be a gemmc.Schedule, not {schedule!r}")
        return schedule or self._schedule

    def _prepared(
        self,
        call: runtime.Call,
        arguments: Sequence[Any],
        keywords: Mapping[str, Any],
        schedule: Schedule | None,
        num_sms: int | None,
    ) -> Prepared:
        """What to launch for every call with the key of `call`, which binds `arguments`."""
        names = self._signature.names
        request = self._request(call, arguments, {**keywords, "num_sms": num_sms}, schedule)
        if _precompiling.current.get() is not None:
            return self._deferred(request, call, arguments)
        if request.source.is_chain:
            return self._prepared_chain(request, arguments)
        if not request.source.is_open:
            loaded = self._load(request, None)
            return Prepared(loaded, runtime.written_by(loaded, names))
        short_list = self._selection(request).short_list
        scalars = [(name, names.index(name)) for name in short_list.limits if name in names]

        def pick(values: Sequence[Any]) -> runtime.Kernel:
            point = {**request.point, **{name: int(values[place]) for name, place in scalars}}
            return self._load(request, short_list.look_up(point))

        loaded = pick(arguments)
        return Prepared(loaded, runtime.written_by(loaded, names), pick if scalars else None)

    def _prepared_chain(self, request: _Request, arguments: Sequence[Any]) -> Prepared:
        names = self._signature.names
        variables = self._chain(request).limits_at(request.point)
        scalars = [(name, names.index(name)) for name in variables if name in names]

        def pick(values: Sequence[Any]) -> runtime.Kernel:
            point = {**request.point, **{name: int(values[place]) for name, place in scalars}}
            return runtime.with_scratch(self._load(request._replace(point=point), None), values)

        loaded = pick(arguments)
        return Prepared(loaded, runtime.written_by(loaded, names), pick if scalars else None)

    def _deferred(
        self, request: _Request, call: runtime.Call, arguments: Sequence[Any]
    ) -> Prepared:
        """As `_prepared`, inside `precompiling`."""
        described = call.arguments

        def pick(values: Sequence[Any]) -> runtime.Kernel:
            at = request._replace(point=point_of(self._signature.names, described, values))

            def entry() -> int | None:
                if at.source.is_chain or not at.source.is_open:
                    return None
                return self._selection(at).short_list.look_up(at.point)

            deferred = _precompiling.Deferred(
                (at.source, at.device, at.num_sms, at.batch_invariant),
                lambda: self._chain(at).decide(at.point) if at.source.is_chain else entry(),
                lambda: self._load(at, entry()),
                at.device.ordinal,
            )
            return cast(runtime.Kernel, deferred)

        return Prepared(pick(arguments), (), pick)

    def _request(
        self,
        call: runtime.Call,
        arguments: Sequence[Any],
        keywords: Mapping[str, Any],
        schedule: Schedule | None,
    ) -> _Request:
        def find_device() -> Device:
            return runtime.device_of(call, self._signature.names)

        return self._checked_request(call.arguments, arguments, keywords, schedule, find_device)

    def _describe(
        self,
        arguments: Sequence[Any],
        schedule: Schedule | None,
        keywords: Mapping[str, Any],
        otherwise: Device = _target.OFFLINE,
    ) -> _Request:
        """As `_request`, for arguments that may be stand-ins."""
        values, keywords = self._split(arguments, keywords)
        described = [
            stand_in(value, name)
            if isinstance(value, Annotation)
            else value
            if isinstance(value, Argument)
            else runtime.bind(value).arguments[0]
            for name, value in zip(self._signature.names, values, strict=True)
        ]

        def find_device() -> Device:
            gpus = [tensor.device for tensor in described if tensor.device != HOST]
            return runtime.gpu(gpus[0]) if gpus else otherwise

        return self._checked_request(described, values, keywords, schedule, find_device)

    def _checked_request(
        self,
        described: Sequence[Argument],
        values: Sequence[Any],
        keywords: Mapping[str, Any],
        schedule: Schedule | None,
        find_device: Callable[[], Device],
    ) -> _Request:
        constants = self._signature.bind(values, self._without_options(keywords))[1]
        forms = self._signature.specialise(described, constants)
        device = _target.restricted(find_device())
        if (num_sms := keywords.get("num_sms")) is not None:
            num_sms = count_in("num_sms", num_sms, 1, sys.maxsize)
        invariant = keywords.get("batch_invariant", False)
        if "batch_invariant" not in constants and not isinstance(invariant, bool):
            raise ArgumentError(f"`batch_invariant` must be True or False, not {invariant!r}")
        source = self._source(forms, constants, self._checked(schedule))
        if source.is_open:
            source = self._source(list(map(_loosened, forms)), constants, source.schedule)
        point = point_of(self._signature.names, described, values)
        return _Request(source, device, point, num_sms, invariant is True)

    def _source(
        self, forms: Sequence[Form], constants: Mapping[str, Any], schedule: Schedule
    ) -> Source:
        key = tuple(forms), _constants_key(constants), schedule
        if (source := self._sources.get(key)) is None:
            source = Source(self._function, self._signature, forms, constants, schedule)
            remember(self._sources, key, source)
        return source

    def _selection(self, request: _Request) -> Selection:
        key = request.source, request.device, request.num_sms, request.batch_invariant
        return self._selections.get(key) or remember(self._selections, key, Selection(*key))

    def _chain(self, request: _Request) -> Chain:
        key = request.source, request.device, request.num_sms, request.batch_invariant
        return self._chains.get(key) or remember(self._chains, key, Chain(*key))

    def _load(self, request: _Request, entry: int | None) -> runtime.Kernel:
        """An entry of the request's short list or, for None, a kernel that has no one such list."""
        if request.source.is_chain:
            recorded = _timeline.current.get() is not None
            _, bundle = self._chain(request).build(request.point, recorded=recorded)
            return _launchable(bundle, recorded)
        if entry is None:
            return self._load_choice(request.source, Choice(), request.device)
        selection, recorded = self._selection(request), _timeline.current.get() is not None
        key = selection, entry, recorded
        if (loaded := self._variants.get(key)) is None:
            bundle = selection.build(entry, recorded=recorded).bundle
            loaded = remember(self._variants, key, _launchable(bundle, recorded))
        return loaded

    def _load_choice(self, source: Source, choice: Choice, device: Device) -> runtime.Kernel:
        recorded = _timeline.current.get() is not None
        key = source, choice, device, recorded
        if (loaded := self._variants.get(key)) is None:
            if known := self._misfits.get(key):
                raise CompileError(known[0], _refusal=known[1])
            try:
                bundle = compile_checked(source.trace(choice, recorded=recorded), device)
            except CompileError as error:
                # Only the text: an exception would keep its callers' tensors alive.
                if error._refusal:
                    remember(self._misfits, key, (str(error), error._refusal))
                raise
            loaded = remember(self._variants, key, _launchable(bundle, recorded))
        return loaded


def _launchable(bundle: compiler.Bundle, recorded: bool) -> runtime.Kernel:
    return (
        cast(runtime.Kernel, _timeline.RecordedKernel(bundle)) if recorded else runtime.load(bundle)
    )


def _with_sizes(value: Any, size: int) -> Any:
    """A stand-in with `size` for each of its symbols. Anything else is returned as it is."""
    if not isinstance(value, Annotation) or not value.shape:
        return value
    sizes = {symbol.name: size for extent in value.shape for symbol in symbols(extent)}
    return replace(value, shape=tuple(evaluate(extent, sizes) for extent in value.shape))


def _loosened(form: Form) -> Form:
    """A stride that follows a dynamic size is as aligned as that size happens to be.

    Below 16 bytes the difference is worth less than a short list for each alignment would cost.
    """
    if isinstance(form, Layout) and None in form.strides and form.alignment < MAX_ALIGNMENT:
        return form.aligned_at_most(4)
    return form


@overload
def kernel(function: Callable[..., Any], /) -> Kernel: ...
@overload
def kernel(*, schedule: Schedule | None = None) -> Callable[[Callable[..., Any]], Kernel]: ...
def kernel(
    function: Callable[..., Any] | None = None, /, *, schedule: Schedule | None = None
) -> Any:
    """Makes a function into a Kernel, which is traced and compiled at its first call of each kind.

    Positional arguments are annotated as tensors or scalars. Keyword-only ones are constants, which
    are compiled in. The function returns nothing: it stores its results in its arguments.

    ```python
    M, N = g.Size("M", dynamic=True), g.Size("N")


    @g.kernel
    def scale(x: g.f32[M, N], factor: g.f32, out: g.bf16[M, N], *, ROWS=8):
        for m in g.work(g.blocks(M, ROWS)):
            out[m, :] = x[m, :] * factor
    ```

    Args:
        function: The kernel's source.
        schedule: The schedule of every call that gives none.
    """
    if function is None:
        return functools.partial(Kernel, schedule=schedule)
    return Kernel(function, schedule)

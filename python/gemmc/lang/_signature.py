"""Reads a kernel's annotations, and checks each call's arguments against them."""

from __future__ import annotations

import contextlib
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from .._errors import ArgumentError, CompileError
from .._types import HOST, Argument
from . import _trace
from ._dtypes import Annotation, DType, DTypes, f32, i32
from ._layouts import Layout, layout_of
from ._sizes import Size, evaluate, is_symbol, symbols

RESERVED = ("schedule", "num_sms")

Form = Layout | DType | None
"""What a kernel is compiled for in one argument: a tensor's layout, a scalar's type, or absence."""


@dataclass(frozen=True)
class Parameter:
    name: str
    annotation: Annotation

    @property
    def shape(self) -> tuple[Size | int, ...]:
        return self.annotation.shape or ()


def stand_in(tensor: Annotation, name: str) -> Argument:
    """An aligned, compact tensor that has no data."""
    shape = tuple(size for size in tensor.shape or () if isinstance(size, int))
    if len(tensor.dtypes) != 1 or not shape or len(shape) != len(tensor.shape or ()):
        raise ArgumentError(f"a stand-in for `{name}` needs one dtype and integer sizes")
    strides = tuple(
        math.prod(shape[:d] if tensor.column_major else shape[d + 1 :]) for d in range(len(shape))
    )
    return Argument("tensor", tensor.dtypes[0].name, shape, strides, 0, HOST)


class Signature:
    def __init__(self, function: Callable[..., Any]) -> None:
        code = getattr(inspect.unwrap(function), "__code__", None)
        if code is None:
            raise _trace.error(f"`kernel` decorates a function, not {function!r}")
        self.name: str = function.__name__
        self.location = (_trace.Place(code.co_filename, code.co_firstlineno, 1),)
        self.python = inspect.signature(function)
        self.parameters: list[Parameter] = []
        self.constants: list[str] = []
        for name, parameter in self.python.parameters.items():
            if name in RESERVED:
                raise self._error(
                    f"`{name}` is an option of every call, so it cannot be an argument"
                )
            if parameter.kind is parameter.KEYWORD_ONLY:
                self.constants.append(name)
            elif parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                raise self._error(f"a kernel names each argument, so it cannot take `{parameter}`")
            else:
                self.parameters.append(Parameter(name, self._annotation(function, parameter)))
        self.names = [parameter.name for parameter in self.parameters]
        self._check_sizes()

    def _error(self, message: str) -> CompileError:
        return _trace.error(message, at=self.location)

    def _annotation(self, function: Callable[..., Any], parameter: inspect.Parameter) -> Annotation:
        name, annotation = parameter.name, parameter.annotation
        if isinstance(annotation, str):
            # As under `from __future__ import annotations`.
            source = inspect.unwrap(function)
            nearby = {**_trace.author_frames()[0].f_locals}
            try:
                annotation = eval(annotation, source.__globals__, nearby)
            except NameError as cause:
                raise self._error(f"cannot read the annotation of `{name}`: {cause}") from None
        if isinstance(annotation, DTypes):
            annotation = Annotation(annotation._choices, None)
        if not isinstance(annotation, Annotation) or (
            annotation.shape is None and annotation.dtypes not in ((f32,), (i32,))
        ):
            raise self._error(
                f"annotate `{name}` as a tensor, such as bf16[M, N], or as f32 or i32; "
                "a compile-time constant goes after `*`"
            )
        if annotation.column_major:
            raise self._error(f"`{name}` takes its strides from each call, so drop the `.T`")
        return annotation | None if parameter.default is None else annotation

    def _check_sizes(self) -> None:
        extents = [extent for parameter in self.parameters for extent in parameter.shape]
        given = {repr(extent) for extent in extents if is_symbol(extent)} | set(self.constants)
        dynamic: dict[str, bool] = {}
        for parameter in self.parameters:
            switch = parameter.annotation.constant
            if isinstance(switch, str) and switch not in self.constants:
                raise self._error(f"`{parameter.name}` depends on `{switch}`, which is no constant")
            for size in (size for extent in parameter.shape for size in symbols(extent)):
                if size.name not in given:
                    raise self._error(
                        f"the shape of `{parameter.name}` needs {size}, which is neither a "
                        "dimension of an argument nor a constant"
                    )
                expected = size.dynamic and size.name not in self.constants
                if dynamic.setdefault(size.name, expected) != size.dynamic:
                    raise self._error(f"the size {size} is both dynamic and compiled in")

    def bind(
        self, arguments: Sequence[Any], keywords: Mapping[str, Any]
    ) -> tuple[list[Any], dict[str, Any]]:
        """The run-time arguments in order, and every constant."""
        try:
            bound = self.python.bind(*arguments, **keywords)
        except TypeError as cause:
            raise ArgumentError(f"`{self.name}` {_reworded(str(cause))}") from None
        bound.apply_defaults()
        values = bound.arguments
        return [values[name] for name in self.names], {n: values[n] for n in self.constants}

    def constant_sizes(self, constants: Mapping[str, Any]) -> dict[str, int]:
        return {name: value for name, value in constants.items() if isinstance(value, int)}

    def specialise(self, arguments: Sequence[Argument], constants: Mapping[str, Any]) -> list[Form]:
        """Checks the arguments, and says what to compile for."""
        pairs = list(zip(self.parameters, arguments, strict=True))
        for parameter, argument in pairs:
            _check_kind(parameter, argument)
        tensors = [(parameter, tensor) for parameter, tensor in pairs if tensor.kind == "tensor"]
        given = self.constant_sizes(constants)
        try:
            sizes = _find_sizes(tensors, given)
        except ArgumentError as cause:
            raise ArgumentError(f"{cause}{_suggest_transpose(tensors, given)}") from None

        forms: list[Form] = []
        for parameter, argument in pairs:
            if argument.kind != "tensor":
                forms.append(None if argument.kind == "none" else parameter.annotation.dtypes[0])
                continue
            dynamic = [
                size > 0
                and any(symbol.dynamic and sizes[symbol.name] for symbol in symbols(extent))
                for extent, size in zip(parameter.shape, argument.shape, strict=True)
            ]
            layout = layout_of(argument, dynamic)
            forms.append(layout.aligned_at_most(1) if parameter.annotation.unaligned else layout)
        return forms


def _reworded(complaint: str) -> str:
    return complaint if complaint.startswith("got") else f"cannot be called so: {complaint}"


def _shape_text(shape: Sequence[Any]) -> str:
    return f"[{', '.join(map(repr, shape))}]"


def _check_kind(parameter: Parameter, argument: Argument) -> None:
    name, annotation, kind = parameter.name, parameter.annotation, argument.kind
    if kind == "none" and annotation.optional:
        return
    found = {"none": "None", "other": argument.dtype, "int": "an int"}.get(kind, f"a {kind}")
    if annotation.shape is None:
        integral = annotation.dtypes == (i32,)
        if kind != "int" and (integral or kind != "float"):
            needed = "an integer" if integral else "a number"
            raise ArgumentError(f"`{name}` must be {needed}, but is {found}")
        return
    if kind != "tensor":
        raise ArgumentError(f"`{name}` must be a tensor, but is {found}")
    allowed = [dtype.name for dtype in annotation.dtypes]
    if argument.dtype not in allowed:
        raise ArgumentError(
            f"`{name}` must have dtype {' or '.join(allowed)}, not {argument.dtype}"
        )
    if len(argument.shape) != len(annotation.shape):
        raise ArgumentError(
            f"`{name}` must have shape {_shape_text(annotation.shape)}, "
            f"not {_shape_text(argument.shape)}"
        )
    if max(argument.shape) >= 2**31:
        raise ArgumentError(f"`{name}` has shape {list(argument.shape)}; a size must be below 2^31")


def _find_sizes(
    tensors: Sequence[tuple[Parameter, Argument]], given: Mapping[str, int]
) -> dict[str, int]:
    """The value of each size, once every shape is known to agree with them."""
    sizes, sources = dict(given), dict.fromkeys(given, "a constant")
    for parameter, tensor in tensors:
        for extent, size in zip(parameter.shape, tensor.shape, strict=True):
            if is_symbol(extent) and repr(extent) not in sizes:
                sizes[repr(extent)], sources[repr(extent)] = size, f"`{parameter.name}`"
    for parameter, tensor in tensors:
        _check_shape(parameter, tensor, sizes, sources)
    return sizes


def _suggest_transpose(
    tensors: Sequence[tuple[Parameter, Argument]], given: Mapping[str, int]
) -> str:
    """A transposed weight defines its sizes wrongly, so the first complaint misleads."""
    for place, (parameter, tensor) in enumerate(tensors):
        turned = tensor._replace(shape=tensor.shape[:-2] + tensor.shape[:-3:-1])
        with contextlib.suppress(ArgumentError):
            _find_sizes([*tensors[:place], (parameter, turned), *tensors[place + 1 :]], given)
            return f"; the shapes would agree if `{parameter.name}` were transposed"
    return ""


def _check_shape(
    parameter: Parameter, tensor: Argument, sizes: Mapping[str, int], sources: Mapping[str, str]
) -> None:
    name = parameter.name
    used = dict.fromkeys(size.name for extent in parameter.shape for size in symbols(extent))
    if unknown := [size for size in used if size not in sizes]:
        raise ArgumentError(f"the shape of `{name}` needs {unknown[0]}, which this call lacks")
    try:
        expected = tuple(evaluate(extent, sizes) for extent in parameter.shape)
    except ZeroDivisionError:
        raise ArgumentError(f"the shape of `{name}` divides by a size that is 0") from None
    if expected != tensor.shape:
        origins = ", ".join(f"{size} = {sizes[size]} from {sources[size]}" for size in used)
        symbolic = f"{_shape_text(parameter.shape)} = " if used else ""
        raise ArgumentError(
            f"`{name}` must have shape {symbolic}{list(expected)}, not {list(tensor.shape)}"
            + (origins and f" ({origins})")
        )

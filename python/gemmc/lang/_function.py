"""Runs a kernel's function on traced arguments, and prints the `func.func` of each stage."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from .._types import ScratchTensor
from . import _stages, _trace
from ._control import require, unfinished
from ._dtypes import DType, i32, u8
from ._layouts import Layout
from ._open import Auto, OpenSizes, SizeKey
from ._schedule import Schedule
from ._scratch import Scratch
from ._signature import Form, Parameter, Signature
from ._sizes import evaluate, is_symbol
from ._tile import Tile, emit
from ._views import View


class Stage(NamedTuple):
    """The kernel of one `work` loop."""

    text: str
    sizes: tuple[SizeKey, ...]
    """The open sizes that a probe has left to it."""
    has_dot: bool = False


class Traced(NamedTuple):
    stages: list[Stage]
    scratch: list[ScratchTensor]
    open_sizes: OpenSizes

    @property
    def text(self) -> str:
        return "// -----\n".join(stage.text for stage in self.stages)

    @property
    def is_chain(self) -> bool:
        """Whether its stages must be linked, to each other or to scratch memory."""
        return len(self.stages) > 1 or bool(self.scratch)


def _declare(
    parameter: Parameter, position: int, form: Layout | DType, constants: Mapping[str, Any]
) -> tuple[Any, str]:
    """An argument's traced value, and its text in the function's header."""
    name = parameter.name
    ssa = f"%{name}" if re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII) else f"%arg.{position}"
    attributes = f"tile.name = {_trace.quote(name)}"
    if isinstance(form, DType):
        scalar = Tile(ssa, form, ())
        scalar._formula = ssa
        return scalar, f"{ssa}: {scalar._type} {{{attributes}}}"
    switch = parameter.annotation.constant
    constant = bool(constants[switch]) if isinstance(switch, str) else switch
    attributes += f", tile.align = {form.alignment}" + ", tile.constant" * constant
    attributes += ", tile.unsigned" * (form.dtype is u8)
    view = View(name, ssa, form.memref(), form.dtype, constant)
    view._declared = tuple(map(repr, parameter.shape))
    view.shape = tuple(
        emit(f"tile.dim {ssa}, {dim} : {view._memref}", i32, ()) if size is None else size
        for dim, size in enumerate(form.shape)
    )
    for dim, size in enumerate(view.shape):
        if isinstance(size, Tile):
            size._formula, size._is_natural = (ssa, dim), True
    return view, f"{ssa}: {view._memref} {{{attributes}}}"


def _relate_sizes(trace: _trace.Trace, views: Sequence[tuple[Parameter, View]]) -> None:
    """Gives each size its value, and writes the relations that the types do not state."""
    for parameter, view in views:
        for extent, size in zip(parameter.shape, view.shape, strict=True):
            if is_symbol(extent):
                trace.sizes.setdefault(repr(extent), size)
    for parameter, view in views:
        shape = tuple(evaluate(extent, trace.sizes) for extent in parameter.shape)
        for dim, (has, needs) in enumerate(zip(view.shape, shape, strict=True)):
            if has is not needs:
                message = f"must have {parameter.shape[dim]} elements along dimension {dim}"
                require(has == needs, message, parameter.name)
        view.shape = shape


def trace_function(
    function: Callable[..., Any],
    signature: Signature,
    forms: Sequence[Form],
    constants: Mapping[str, Any],
    schedule: Schedule,
    open_sizes: OpenSizes,
    chosen: Schedule | Mapping[int, Schedule],
) -> Traced:
    """The kernel in the tile dialect.

    `schedule` is the author's, and `chosen` the compiler's, which may differ by stage.
    `open_sizes` gives those their values.
    """
    pairs = list(zip(signature.parameters, forms, strict=True))
    trace = _trace.Trace(signature.location, sys._getframe(), open_sizes)
    trace.sizes.update(signature.constant_sizes(constants))
    trace.names.update(signature.names)
    location = trace.loc(signature.location)
    with trace.active():
        declared = [
            (None, "") if form is None else _declare(parameter, position, form, constants)
            for position, (parameter, form) in enumerate(pairs)
        ]
        values = [value for value, _ in declared]
        named = zip(signature.parameters, values, strict=True)
        _relate_sizes(trace, [(p, value) for p, value in named if isinstance(value, View)])
        opened = {n: trace.open.take(v, n) for n, v in constants.items() if isinstance(v, Auto)}
        result = function(*values, **{**constants, **opened})
        trace.open.finish()
        if _trace.current().scope is not trace.root:
            raise unfinished(trace.scope)
        if result is not None:
            raise _trace.error("a kernel returns nothing; store its result in a tensor argument")
        if not trace.loops:
            raise _trace.error(f"`{signature.name}` has no `work` loop")
    tensors = [parameter.name for parameter, _ in pairs if parameter.shape]
    tensors += [view._name for view in trace.scratch]
    absent = [parameter.name for parameter, form in pairs if form is None]
    declared = [(value, text) for value, text in declared if text]

    def spell(number: int, name: str, arguments: Sequence[str], body: str, given: Schedule) -> str:
        own = chosen if isinstance(chosen, Schedule) else chosen.get(number, Schedule())
        fields = {"schedule": given._mlir(tensors, absent), "chosen": own._mlir(tensors, absent)}
        spelled = ", ".join(f"tile.{field} = {text}" for field, text in fields.items() if text)
        attributes = spelled and f"\n    attributes {{{spelled}}}"
        header = ",\n".join(f"    {text} {location}" for text in arguments)
        return (
            f"func.func @{_trace.quote(name)}(\n{header}){attributes} {{\n"
            f"{body}  return {location}\n}} {location}\n"
        )

    aliases = trace.location_aliases()
    if len(trace.loops) == 1 and not trace.scratch:
        arguments = [text for _, text in declared]
        text = spell(0, signature.name, arguments, trace.root.text(), trace.loops[0].over(schedule))
        text += "".join(f"{alias} = {value}\n" for alias, value in aliases.items())
        return Traced([Stage(text, ())], [], open_sizes)

    views = [value for value, _ in declared if isinstance(value, View)] + trace.scratch
    slices = _stages.cut(trace, schedule, {view._ssa for view in views if view._constant})
    stages = []
    for number, part in enumerate(slices):
        # The timeline's log must stay the last argument, so scratch tensors come first.
        own = [view for view in trace.scratch if view._ssa in part.touched]
        arguments = [
            f"{text[:-1]}, tile.constant}}" if text.partition(":")[0] in part.settled else text
            for text in [*map(_declare_scratch, own), *(text for _, text in declared)]
        ]
        unused = {view._name for view in views if view._ssa not in part.touched}
        body = "".join(line.text for line in part.lines)
        name = f"{signature.name}.{number + 1}"
        text = "".join(f"{view._memref} = {view._layout().memref()}\n" for view in own)
        text += spell(number, name, arguments, body, _without(part.schedule, unused))
        sizes = open_sizes.marked_in(part.lines)
        stages.append(Stage(_stages.renumbered(text, aliases), sizes, part.has_dot))
    scratch = [
        ScratchTensor(view._name, view.dtype.itemsize, view._layout().shape, view._order())
        for view in trace.scratch
    ]
    return Traced(stages, scratch, open_sizes)


def _declare_scratch(view: Scratch) -> str:
    attributes = f"tile.name = {_trace.quote(view._name)}, tile.align = {view._layout().alignment}"
    return f"{view._ssa}: {view._memref} {{{attributes}}}"


def _without(schedule: Schedule, tensors: set[str]) -> Schedule:
    """A kernel's schedule may name tensors that only its other stages use."""

    def kept(choices: Any) -> Any:
        return tuple(pair for pair in choices or () if pair[0] not in tensors)

    return replace(schedule, transfers=kept(schedule.transfers), eviction=kept(schedule.eviction))

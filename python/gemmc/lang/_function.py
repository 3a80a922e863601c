"""Runs a kernel's function on traced arguments, and prints the `func.func` around it."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from . import _trace
from ._control import require, unfinished
from ._dtypes import DType, i32
from ._layouts import Layout
from ._open import Auto, OpenSizes
from ._schedule import Schedule
from ._signature import Form, Parameter, Signature
from ._sizes import evaluate, is_symbol
from ._tile import Tile, emit
from ._views import View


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
    view = View(name, ssa, form.memref(), form.dtype, constant)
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
    chosen: Schedule,
) -> str:
    """The kernel in the tile dialect.

    `schedule` is the author's, and `chosen` the compiler's. `open_sizes` gives them their values.
    """
    pairs = list(zip(signature.parameters, forms, strict=True))
    tensors = [parameter.name for parameter, _ in pairs if parameter.shape]
    absent = [parameter.name for parameter, form in pairs if form is None]
    spelled = {"schedule": schedule._mlir(tensors, absent), "chosen": chosen._mlir(tensors, absent)}
    attribute = ", ".join(f"tile.{name} = {text}" for name, text in spelled.items() if text)
    trace = _trace.Trace(signature.location, sys._getframe(), open_sizes)
    trace.sizes.update(signature.constant_sizes(constants))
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
        if trace.work is None:
            raise _trace.error(f"`{signature.name}` has no `work` loop")
    arguments = ",\n".join(f"    {text} {location}" for _, text in declared if text)
    attributes = attribute and f"\n    attributes {{{attribute}}}"
    return (
        f"func.func @{_trace.quote(signature.name)}(\n{arguments}){attributes} {{\n"
        f"{trace.root.text()}  return {location}\n}} {location}\n{trace.location_aliases()}"
    )

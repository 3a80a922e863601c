"""Users' kernels as custom ops."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from ... import runtime
from ..._errors import ArgumentError
from ...jit import _target
from ...jit._kernel import Kernel, remember
from ...lang._dtypes import i32
from ...lang._signature import Parameter
from ...ops._torch import define
from ...runtime._eager import needs_dispatcher

_NAME = r"[A-Za-z_]\w*"
# An op lives as long as its library.
_libraries: dict[str, Any] = {}


def _field(position: int, parameter: Parameter, mutates: Sequence[str]) -> str:
    annotation, name = parameter.annotation, parameter.name
    if annotation.shape is None:
        kind = "SymInt" if annotation.dtypes == (i32,) else "float"
    else:
        kind = f"Tensor(a{position}!)" if name in mutates else "Tensor"
    spelling = name if re.fullmatch(_NAME, name, re.ASCII) else f"argument{position}"
    return f"{kind}{'?' * annotation.optional} {spelling}"


def register(
    name: str, kernel: Kernel, mutates: Sequence[str], keywords: Mapping[str, Any]
) -> Callable[..., None]:
    if not isinstance(name, str) or not re.fullmatch(f"{_NAME}::{_NAME}", name, re.ASCII):
        raise ArgumentError(f'`name` must be two identifiers, as in "mine::linear", not {name!r}')
    if not isinstance(kernel, Kernel):
        raise ArgumentError(f"`kernel` must be a gemmc.Kernel, not {kernel!r}")
    signature, constants = kernel._signature, dict(keywords)
    schedule = constants.pop("schedule", None)
    kernel._checked(schedule)
    num_sms = constants.pop("num_sms", None)
    known = (*signature.constants, "batch_invariant")
    if unknown := [constant for constant in constants if constant not in known]:
        raise ArgumentError(f"`{signature.name}` has no constant `{unknown[0]}`")
    tensors = [parameter.name for parameter in signature.parameters if parameter.shape]
    if isinstance(mutates, str) or not mutates or not set(mutates) <= set(tensors):
        raise ArgumentError(f"`mutates` must list some of {', '.join(tensors)}, not {mutates!r}")
    mutates, names = tuple(mutates), tuple(signature.names)
    outputs = tuple(map(names.index, mutates))
    identity = object()

    def launch(*arguments: Any) -> None:
        call = runtime.bind(*arguments)
        key = (identity, call.key, _target.active.get())
        if (prepared := kernel._calls.get(key)) is None:
            prepared = kernel._prepared(call, arguments, constants, schedule, num_sms)
            for position in prepared.written:
                if (written := names[position]) not in mutates:
                    raise ArgumentError(f"`{name}` writes `{written}`, so `mutates` must list it")
            prepared = remember(kernel._calls, key, prepared._replace(written=outputs))
        prepared.launch(call, arguments, num_sms)

    namespace, _, short = name.partition("::")
    fields = ", ".join(_field(*numbered, mutates) for numbered in enumerate(signature.parameters))
    if name in _libraries:
        # As when a notebook's cell runs again.
        _libraries.pop(name)._destroy()
    library = torch.library.Library(namespace, "FRAGMENT")
    op = define(library, short, f"({fields}) -> ()", launch, lambda *_: None)
    _libraries[name] = library
    # The first tensor that is given stands for them all.
    positions = [names.index(tensor) for tensor in tensors]
    defaults = {
        key: parameter.default
        for key, parameter in signature.python.parameters.items()
        if key in names and parameter.default is not parameter.empty
    }

    def call(*arguments: Any, **named: Any) -> None:
        if named or len(arguments) != len(names):
            rest, given = names[len(arguments) :], {**defaults, **named}
            if len(arguments) > len(names) or not set(named) <= set(rest) <= set(given):
                raise ArgumentError(f"`{name}` takes the arguments {', '.join(names)}")
            arguments = (*arguments, *[given[key] for key in rest])
        for position in positions:
            if arguments[position] is not None:
                break
        if needs_dispatcher(torch, arguments[position]):
            op(*arguments)
        else:
            launch(*arguments)

    return call

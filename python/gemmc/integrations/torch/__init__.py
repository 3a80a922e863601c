"""Makes ops and kernels visible to PyTorch's tracers. It imports PyTorch only when one traces."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

from ...jit._kernel import Kernel
from ...runtime._eager import mark_written, needs_dispatcher

_Op = TypeVar("_Op", bound=Callable[..., Any])


def traceable(function: _Op) -> _Op:
    """`function`, which a tracer sees as the custom op that `_ops` registers under its name."""
    name, modules = function.__name__, sys.modules
    first = next(iter(inspect.signature(function).parameters))

    @functools.wraps(function)
    def op(*arguments: Any, **keywords: Any) -> Any:
        if "torch" not in modules:
            return function(*arguments, **keywords)
        import torch

        if needs_dispatcher(torch, arguments[0] if arguments else keywords.get(first)):
            # A tracer runs an import for real, so this registers the ops in time.
            from ._ops import OPS

            return OPS[name](*arguments, **keywords)
        result = function(*arguments, **keywords)
        if "out" in keywords:
            mark_written(torch, keywords["out"])
        return result

    return cast(_Op, op)


def custom_op(
    name: str, kernel: Kernel, /, *, mutates: Sequence[str], **keywords: Any
) -> Callable[..., None]:
    """Registers a kernel with PyTorch as `name`, such as "mine::linear".

    The result takes the kernel's run-time arguments. A tracer sees the custom op, and an eager call
    launches at once.

    Args:
        mutates: The arguments that the kernel writes. Writing another is an error.
        keywords: The kernel's constants, `schedule` and `num_sms`, for every call.
    """
    from ._kernels import register

    return register(name, kernel, mutates, keywords)

"""Updates of a tensor that any number of items may make to the same elements.

None gives the old value back. A kernel's results therefore cannot depend on the order in which its
items run, but for the rounding of floating-point sums.
"""

from __future__ import annotations

from typing import Any

from . import _trace
from ._dtypes import bf16, f16, f32, i32, i64
from ._views import View


def _update(name: str, combiner: str, view: View, index: Any, value: Any) -> None:
    if not isinstance(view, View):
        raise _trace.error(
            f"`{name}` takes a tensor, an index and a value, as in `{name}(out, (m, n), x)`, "
            f"not {view!r}"
        )
    allowed = [f32, i32, i64, *[bf16, f16] * (combiner == "sum")]
    if view.dtype not in allowed:
        names = ", ".join(dtype.name for dtype in allowed)
        raise _trace.error(f"`{view._name}` holds {view.dtype}, but `{name}` takes only {names}")
    view._write(index, value, combiner)


def atomic_add(view: View, index: Any, value: Any) -> None:
    """Adds `value` to `view[index]`, each element in one indivisible step.

    Any number of items and elements may add to one place, in any order. Each real element counts
    exactly once under every schedule, and padding never counts. The old value is not returned, so
    only the rounding of a floating-point sum can differ between runs.

    A load, a store or another kind of atomic that may touch the same elements in the same `work`
    loop is refused. Clear the tensor in an earlier loop, and read it in a later one.

    Args:
        view: A tensor of f32, bf16, f16, i32 or i64. An f32 sum flushes subnormal values to zero.
        index: What would stand between the brackets, as in `atomic_add(out, (m, n), acc)`.
        value: What would stand on the right of a store.
    """
    _update("atomic_add", "sum", view, index, value)


def atomic_max(view: View, index: Any, value: Any) -> None:
    """Raises `view[index]` to at least `value`, under the rules of `atomic_add`.

    The tensor holds f32, i32 or i64. A NaN in `value` wins. The tensor must not start with one.
    """
    _update("atomic_max", "max", view, index, value)


def atomic_min(view: View, index: Any, value: Any) -> None:
    """Lowers `view[index]` to at most `value`, under the rules of `atomic_max`."""
    _update("atomic_min", "min", view, index, value)

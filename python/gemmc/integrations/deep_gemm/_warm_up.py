"""Makes an engine's warm-up build the kernels that it will serve with.

DeepGEMM copies scales into one layout before each product, so engines warm it up with any. Here
the products read scales where they lie, and each layout has its own kernels.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from ...ops._dense._recipe import BLOCK
from ...runtime import bind, empty
from ._checks import with_addend
from ._layouts import _column_major
from ._settings import settings


def layouts_to_run(
    operands: Sequence[Any], block: tuple[int, int] = BLOCK
) -> Iterator[Sequence[Any]]:
    """The operands, and in compile mode then a copy whose scales of single rows are column-major.

    Both give the same result, so a product that only writes `d` may run on each.
    """
    yield operands
    if settings.compile_mode:
        served = list(operands)
        for i in (1, 3) if block[0] == 1 else (1,):
            served[i] = _column_major(operands[i])
        if any(new is not old for new, old in zip(served, operands, strict=True)):
            yield served


def warm_up(
    product: Callable[[bool, Sequence[Any], Any], Any],
    operands: Sequence[Any],
    d: Any,
    c: Any,
    block: tuple[int, int],
) -> None:
    """`with_addend` for `product(accumulate, operands, d)`, which runs on each layout."""

    def on_each_layout(accumulate: bool) -> None:
        for inputs in layouts_to_run(operands, block):
            # Only the first may add to `d`.
            product(
                accumulate, inputs, _zeros_like(d) if accumulate and inputs is not operands else d
            )

    with_addend(on_each_layout, c, d)


def _zeros_like(d: Any) -> Any:
    """With the same strides, which the kernel depends on."""
    found = bind(d).arguments[0]
    zeros = empty(d, found.shape, found.dtype, [abs(step) for step in found.strides])
    zeros[...] = 0
    return zeros

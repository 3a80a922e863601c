"""Makes an engine's warm-up build the kernels that it will serve with.

DeepGEMM copies scales into one layout before each product, so engines warm it up with any, at the
values of M where DeepGEMM changes its tiles. Here the products read scales where they lie, each
layout has its own kernels, and the tiles change elsewhere. There are two remedies:

- Once a weight has met several values of M, all the kernels that it can need are built.
- In compile mode, a product also runs on column-major scales, which covers the rarer calls.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

from ... import ops
from ...jit._kernel import remember
from ...jit._precompiling import precompiling, token_counts
from ...lang._dtypes import BY_NAME, Annotation, i32
from ...ops._dense._recipe import BLOCK
from ...runtime import HOST, bind, dtype_name, empty
from ._checks import with_addend
from ._contiguous import M, contiguous
from ._layouts import _column_major
from ._settings import settings

# A weight that meets this many values of M is taken to be serving. Fewer would make a script that
# tries a small, a medium and a large product wait for kernels that it never uses.
_SWEEP = 4
_rows_seen: dict[Hashable, set[int]] = {}


def _starts_sweep(kind: Hashable, rows: int) -> bool:
    """True once for each kind of call, at its `_SWEEP`th distinct count of rows."""
    if (seen := _rows_seen.get(kind)) is None:
        seen = remember(_rows_seen, kind, set())
    if len(seen) >= _SWEEP:
        return False
    seen.add(rows)
    return len(seen) == _SWEEP


def _gpu_of(tensor: Any) -> int | None:
    device = bind(tensor).arguments[0].device
    return None if device == HOST else device


def expect_dense(b: Any, b_scale: Any, d: Any, block: tuple[int, int] = BLOCK) -> None:
    """Follows a dense product, and builds its kernels for every M if it is one of a sweep."""
    kind = b.shape, b.dtype, d.dtype, block, settings.num_sms, settings.deterministic
    if 0 not in d.shape and len(b.shape) == 2 and _starts_sweep(kind, d.shape[0]):
        ops.precompile(
            *b.shape,
            dtype=b.dtype,
            scale_dtype=None if b_scale is None else b_scale.dtype,
            block=block,
            out_dtype=d.dtype,
            device=_gpu_of(d),
            **settings.options(),
        )


def expect_contiguous(
    b: Any, b_scale: Any, d: Any, has_ends: bool, keywords: Mapping[str, Any]
) -> None:
    """As `expect_dense`, for a call of `contiguous` with these keywords."""
    if not _starts_sweep((b.shape, b.dtype, d.dtype, has_ends, *keywords.values()), d.shape[0]):
        return
    groups, n, k = b.shape
    layouts: list[Annotation | None] = [None]
    if b_scale is not None:
        scale, depth = BY_NAME[dtype_name(b_scale.dtype)], b_scale.shape[-1]
        layouts = [scale[M, depth], scale[depth, M].T]
    a, result = BY_NAME[dtype_name(b.dtype)][M, k], BY_NAME[dtype_name(d.dtype)][M, n]
    grouping = (None, i32[groups]) if has_ends else (i32[M], None)
    for a_scale in layouts:
        arguments = a, a_scale, b, b_scale, result, *grouping
        contiguous.precompile(*arguments, device=_gpu_of(d), **keywords)


def expect_masked(product: Callable[[int], object], tensors: Sequence[Any], expected: int) -> None:
    """As `expect_dense`, for `product(expected_m)` on these tensors, of which `a` is the first."""
    if _starts_sweep((bind(*tensors).key, *settings.options().values()), expected):
        with precompiling():
            for rows in token_counts(tensors[0].shape[1]):
                product(rows)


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

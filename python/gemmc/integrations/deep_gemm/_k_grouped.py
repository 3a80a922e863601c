"""Weight gradients of groups of tokens. The host knows the groups, so each is one launch."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

from ... import ops
from ..._errors import ArgumentError
from ._checks import (
    apart_from,
    block_of,
    bounds_of,
    expect,
    formerly,
    operand,
    refuse,
    tensor,
    with_addend,
)
from ._dense import bf16_any_depth
from ._settings import settings

_with_former_names = formerly(ks="ks_cpu", ks_tensor="grouped_layout")


def _result_sizes(d: Any, bounds: Sequence[int]) -> tuple[int, int]:
    _, m, n = tensor(d, "d", 3).shape
    expect(d, "d", (len(bounds) - 1, m, n), "f32")
    return m, n


def _flat(values: Any, name: str, count: int) -> Any:
    found = math.prod(tensor(values, name).shape)
    if found != count:
        raise ArgumentError(f"`{name}` must have {count} elements for `ks_cpu`, not {found}")
    return values.reshape(-1)


@_with_former_names
def k_grouped_fp8_gemm_nt_contiguous(
    a: Any,
    b: Any,
    d: Any,
    ks_cpu: Sequence[int],
    grouped_layout: Any,
    c: Any = None,
    recipe: Any = (1, 1, 128),
    compiled_dims: str = "mn",
    use_psum_layout: bool = False,
) -> None:
    """`d[i] = c[i] + a_i @ b_i.T`, where `a[0]` holds each `a_i[M, ks_cpu[i]]` in turn.

    The scales are `[M, sum(ks_cpu) / 128]`. `b` is laid out likewise.

    `ks=` and `ks_tensor=` are also taken for `ks_cpu` and `grouped_layout`.
    """
    (x, x_scale), (y, y_scale) = operand(a, "a"), operand(b, "b")
    if block_of(recipe) != (1, 128):
        refuse("this recipe here", "the call takes only (1, 1, 128), as DeepGEMM's does")
    bounds = bounds_of(ks_cpu, grouped_layout, use_psum_layout)
    if any(bound % 128 for bound in bounds):
        raise ArgumentError(f"`ks_cpu` must hold multiples of 128, not {list(ks_cpu)}")
    (m, n), total = _result_sizes(d, bounds), bounds[-1]
    x, y = _flat(x, "a[0]", total * m), _flat(y, "b[0]", total * n)
    expect(x_scale, "a[1]", (m, total // 128), "f32")
    expect(y_scale, "b[1]", (n, total // 128), "f32")
    x, x_scale, y, y_scale = (apart_from(d, value) for value in (x, x_scale, y, y_scale))

    def product(accumulate: bool) -> None:
        for group, (start, stop) in enumerate(itertools.pairwise(bounds)):
            blocks = slice(start // 128, stop // 128)
            if start < stop:
                ops.weight_gradient(
                    x[start * m : stop * m].reshape(m, stop - start),
                    x_scale[:, blocks],
                    y[start * n : stop * n].reshape(n, stop - start),
                    y_scale[:, blocks],
                    out=d[group],
                    accumulate=accumulate,
                    num_sms=settings.num_sms,
                )
            elif not accumulate:
                d[group] = 0

    with_addend(product, c, d)


@_with_former_names
def k_grouped_bf16_gemm_tn_contiguous(
    a: Any,
    b: Any,
    d: Any,
    ks_cpu: Sequence[int],
    grouped_layout: Any,
    c: Any = None,
    compiled_dims: str = "mn",
    use_psum_layout: bool = False,
) -> None:
    """`d[i] = c[i] + a_i.T @ b_i`, where `a_i` and `b_i` are the next `ks_cpu[i]` rows.

    `ks=` and `ks_tensor=` are also taken for `ks_cpu` and `grouped_layout`.
    """
    bounds = bounds_of(ks_cpu, grouped_layout, use_psum_layout)
    m, n = _result_sizes(d, bounds)
    expect(a, "a", (bounds[-1], m), "bf16")
    expect(b, "b", (bounds[-1], n), "bf16")
    a, b = apart_from(d, a), apart_from(d, b)

    def product(accumulate: bool) -> None:
        for group, (start, stop) in enumerate(itertools.pairwise(bounds)):
            if start < stop:
                bf16_any_depth(a[start:stop].T, b[start:stop].T, d[group], accumulate)
            elif not accumulate:
                d[group] = 0

    with_addend(product, c, d)

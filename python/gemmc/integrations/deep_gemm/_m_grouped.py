"""Products whose rows fall into groups, each with its own weights."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

from ... import ops, runtime
from ..._errors import ArgumentError
from ...lang._schedule import count_in
from ...lang._sizes import cdiv
from ...ops._grouped import tiles_by_ids
from ...ops._grouped.tiling import tiles_from_bounds
from . import _kernels
from ._checks import (
    block_of,
    expect,
    formerly,
    operand,
    refuse,
    require_usual_block,
    tensor,
    transposed,
)
from ._launch import bf16_tilings, height_for, launch, run
from ._settings import settings
from ._warm_up import layouts_to_run

# Groups are often this much larger than expected.
_MARGIN = 1.3
_with_former_names = formerly(m_indices="grouped_layout")


def _contiguous(
    product: Callable[[Any], Any],
    groups: int,
    d: Any,
    grouped_layout: Any,
    use_psum_layout: bool,
    ensure_zero_padding: bool,
) -> None:
    """Calls `product` with the group of each row, and then clears the padding."""
    (rows, n), sms = tensor(d, "d", 2).shape, settings.num_sms
    expect(grouped_layout, "grouped_layout", [groups if use_psum_layout else rows], "i32")
    ids = grouped_layout
    if use_psum_layout:
        ids = runtime.empty(grouped_layout, (rows,), "i32")
        if rows:
            _kernels.ids_from_ends(grouped_layout, ids, ALIGNMENT=settings.alignment, num_sms=sms)
    product(ids)
    if rows and n and (ensure_zero_padding or not use_psum_layout):
        _kernels.zero_padding(ids, d, num_sms=sms)


@_with_former_names
def m_grouped_fp8_fp4_gemm_nt_contiguous(
    a: Any,
    b: Any,
    d: Any,
    grouped_layout: Any,
    recipe: Any = None,
    recipe_a: Any = None,
    recipe_b: Any = None,
    compiled_dims: str = "nk",
    disable_ue8m0_cast: bool = False,
    use_psum_layout: bool = False,
    ensure_zero_padding: bool = True,
    expected_m_for_psum_layout: int | None = None,
) -> None:
    """`d[row] = a[row] @ b[group].T`, for `a[M, K]` and `b[G, N, K]`.

    `grouped_layout` holds each row's group or -1, or with `use_psum_layout` each group's end.
    """
    operands = (*operand(a, "a"), *operand(b, "b"))
    require_usual_block(block_of(recipe, recipe_a, recipe_b))

    def product(ids: Any) -> None:
        rows, sms = expected_m_for_psum_layout, settings.num_sms
        for inputs in layouts_to_run(operands):
            ops.grouped_scaled_mm(*inputs, group_ids=ids, expected_rows=rows, out=d, num_sms=sms)

    groups = tensor(operands[2], "b[0]", 3).shape[0]
    _contiguous(product, groups, d, grouped_layout, use_psum_layout, ensure_zero_padding)


def m_grouped_fp8_fp4_gemm_nt_masked(
    a: Any,
    b: Any,
    d: Any,
    masked_m: Any,
    expected_m: int,
    recipe: Any = None,
    recipe_a: Any = None,
    recipe_b: Any = None,
    compiled_dims: str = "nk",
    disable_ue8m0_cast: bool = False,
    *,
    enable_overlap: bool = False,
    max_block_n: int = 256,
    signal: Any = None,
) -> None:
    """`d[i] = a[i] @ b[i].T`, in the first `masked_m[i]` rows.

    The last three arguments belong to SGLang's fork of DeepGEMM.
    """
    if enable_overlap:
        refuse("`enable_overlap`", "its kernels do not signal each finished tile")
    operands, sms = (*operand(a, "a"), *operand(b, "b")), settings.num_sms
    require_usual_block(block_of(recipe, recipe_a, recipe_b))
    if d is None or masked_m is None:
        raise ArgumentError("`d` and `masked_m` must be tensors, not None")
    for inputs in layouts_to_run(operands):
        ops.grouped_scaled_mm(
            *inputs, counts=masked_m, expected_rows=expected_m, out=d, num_sms=sms
        )


def _bf16_sizes(a: Any, b: Any, d: Any, *, masked: bool) -> tuple[int, int, int]:
    """The groups, rows and columns."""
    groups, n, k = tensor(b, "b", 3).shape
    rows, lead = tensor(a, "a", 2 + masked).shape[-2], (groups,) * masked
    expect(a, "a", (*lead, rows, k), "bf16")
    expect(b, "b", (groups, n, k), "bf16")
    expect(d, "d", (*lead, rows, n), "bf16", "f32")
    return groups, rows, n


@_with_former_names
def m_grouped_bf16_gemm_nt_contiguous(
    a: Any,
    b: Any,
    d: Any,
    grouped_layout: Any,
    compiled_dims: str = "nk",
    use_psum_layout: bool = False,
    ensure_zero_padding: bool = True,
    expected_m_for_psum_layout: int | None = None,
) -> None:
    """As `m_grouped_fp8_fp4_gemm_nt_contiguous`, with no scales."""
    groups, rows, n = _bf16_sizes(a, b, d, masked=False)
    expected = rows // max(groups, 1)
    if expected_m_for_psum_layout is not None:
        name = "expected_m_for_psum_layout"
        expected = count_in(name, expected_m_for_psum_layout, 0, sys.maxsize)
    height = height_for(_MARGIN * expected)

    def product(ids: Any) -> None:
        if groups and rows and n:
            tiles = tiles_by_ids(run, ids, ids, groups, height)
            tilings = functools.partial(bf16_tilings, height, n, cluster=(1, 2))
            launch(_kernels.bf16_contiguous, (a, b, d, tiles), tilings, BM=height)

    _contiguous(product, groups, d, grouped_layout, use_psum_layout, ensure_zero_padding)


def m_grouped_bf16_gemm_nt_masked(
    a: Any, b: Any, d: Any, masked_m: Any, expected_m: int, compiled_dims: str = "nk"
) -> None:
    """As `m_grouped_fp8_fp4_gemm_nt_masked`, with no scales."""
    groups, rows, n = _bf16_sizes(a, b, d, masked=True)
    expect(masked_m, "masked_m", [groups], "i32")
    height = height_for(_MARGIN * count_in("expected_m", expected_m, 0, sys.maxsize))
    if groups and rows and n:
        tiles = runtime.empty(masked_m, (groups * cdiv(rows, height) + 1, 3), "i32")
        tiles_from_bounds(masked_m, rows, tiles, BM=height, COUNTED=True, num_sms=settings.num_sms)
        tilings = functools.partial(bf16_tilings, height, n, cluster=(1, 2))
        launch(_kernels.bf16_masked, (a, b, d, tiles), tilings, BM=height)


def m_grouped_fp8_fp4_gemm_nn_contiguous(a: Any, b: Any, *others: Any, **options: Any) -> None:
    """The `nt` form, with `b` as `[G, K, N]`."""
    m_grouped_fp8_fp4_gemm_nt_contiguous(a, transposed(b, "b", 3), *others, **options)


def m_grouped_bf16_gemm_nn_contiguous(a: Any, b: Any, *others: Any, **options: Any) -> None:
    """The `nt` form, with `b` as `[G, K, N]`."""
    m_grouped_bf16_gemm_nt_contiguous(a, transposed(b, "b", 3), *others, **options)

"""Products whose rows fall into groups, each with its own weights."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

from ... import ops
from ..._errors import ArgumentError
from ...lang._schedule import count_in
from ...ops._options import switch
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
from ._contiguous import contiguous
from ._settings import settings
from ._warm_up import expect_contiguous, expect_masked, layouts_to_run

_with_former_names = formerly(m_indices="grouped_layout")


def _multiply_contiguous(
    operands: Sequence[Any],
    d: Any,
    grouped_layout: Any,
    use_psum_layout: bool,
    ensure_zero_padding: bool,
    expected_m: int | None,
) -> None:
    """`expected_m` is only checked: tiles are as high as the groups' alignment allows."""
    (rows, n), groups = tensor(d, "d", 2).shape, tensor(operands[2], "b", 3).shape[0]
    expect(grouped_layout, "grouped_layout", [groups if use_psum_layout else rows], "i32")
    if expected_m is not None:
        count_in("expected_m_for_psum_layout", expected_m, 0, sys.maxsize)
    layout = (None, grouped_layout) if use_psum_layout else (grouped_layout, None)
    pads = not use_psum_layout or switch(ensure_zero_padding, "ensure_zero_padding")
    keywords = {"ALIGNMENT": settings.alignment, "PADS": pads, **settings.options()}
    if rows and n:
        for inputs in layouts_to_run(operands) if operands[1] is not None else [operands]:
            contiguous(*inputs, d, *layout, **keywords)
        expect_contiguous(operands[2], operands[3], d, use_psum_layout, keywords)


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

    It is one kernel in one launch, whose tiles' height divides the groups' alignment. The rows of
    `d` that pad a group become 0.

    Args:
        grouped_layout: Each row's group or -1, or with `use_psum_layout` each group's end. It may
            also be given as `m_indices=`. Ids whose groups do not keep to the alignment give the
            right result if the groups ascend, but a tile is multiplied once for each group in it.
            In another order, or if one group's rows lie amid another's, some rows may become NaN.
        ensure_zero_padding: With `use_psum_layout`, padding becomes 0 only if this is set, and only
            up to the last group's aligned end.
        expected_m_for_psum_layout: Has no effect.
    """
    operands = (*operand(a, "a"), *operand(b, "b"))
    require_usual_block(block_of(recipe, recipe_a, recipe_b))
    options = use_psum_layout, ensure_zero_padding, expected_m_for_psum_layout
    _multiply_contiguous(operands, d, grouped_layout, *options)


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

    The last three arguments belong to SGLang's fork of DeepGEMM. `enable_overlap` is not offered,
    and without it `max_block_n` and `signal` have no effect.
    """
    if enable_overlap:
        refuse("`enable_overlap`", "its kernels do not signal each finished tile")
    operands = (*operand(a, "a"), *operand(b, "b"))
    require_usual_block(block_of(recipe, recipe_a, recipe_b))
    for inputs in layouts_to_run(operands):
        _multiply_masked(inputs, d, masked_m, expected_m)


def _multiply_masked(operands: Sequence[Any], d: Any, masked_m: Any, expected_m: int) -> None:
    if d is None or masked_m is None:
        raise ArgumentError("`d` and `masked_m` must be tensors, not None")
    options = settings.options()

    def product(rows: int) -> None:
        ops.grouped_scaled_mm(*operands, counts=masked_m, expected_rows=rows, out=d, **options)

    product(expected_m)
    expect_masked(product, (*operands, d), expected_m)


def _check_bf16(a: Any, b: Any, d: Any, *, masked: bool) -> None:
    groups, n, k = tensor(b, "b", 3).shape
    rows, lead = tensor(a, "a", 2 + masked).shape[-2], (groups,) * masked
    expect(a, "a", (*lead, rows, k), "bf16")
    expect(b, "b", (groups, n, k), "bf16")
    expect(d, "d", (*lead, rows, n), "bf16", "f32")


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
    _check_bf16(a, b, d, masked=False)
    options = use_psum_layout, ensure_zero_padding, expected_m_for_psum_layout
    _multiply_contiguous((a, None, b, None), d, grouped_layout, *options)


def m_grouped_bf16_gemm_nt_masked(
    a: Any, b: Any, d: Any, masked_m: Any, expected_m: int, compiled_dims: str = "nk"
) -> None:
    """As `m_grouped_fp8_fp4_gemm_nt_masked`, with no scales."""
    _check_bf16(a, b, d, masked=True)
    _multiply_masked((a, None, b, None), d, masked_m, expected_m)


def m_grouped_fp8_fp4_gemm_nn_contiguous(a: Any, b: Any, *others: Any, **options: Any) -> None:
    """The `nt` form, with `b` as `[G, K, N]`."""
    m_grouped_fp8_fp4_gemm_nt_contiguous(a, transposed(b, "b", 3), *others, **options)


def m_grouped_bf16_gemm_nn_contiguous(a: Any, b: Any, *others: Any, **options: Any) -> None:
    """The `nt` form, with `b` as `[G, K, N]`."""
    m_grouped_bf16_gemm_nt_contiguous(a, transposed(b, "b", 3), *others, **options)

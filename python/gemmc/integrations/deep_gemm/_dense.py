"""The dense products. `nt` takes `a[M, K]` and `b[N, K]`, and each other letter transposes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from ... import ops
from ..._errors import ArgumentError
from ...lang._schedule import count_in
from . import _kernels
from ._checks import (
    block_of,
    expect,
    operand,
    refuse,
    require_usual_block,
    tensor,
    transposed,
    with_addend,
)
from ._settings import settings
from ._warm_up import expect_dense, layouts_to_run, warm_up

_RESULTS = ("bf16", "f32")


def _compiles_k_in(compiled_dims: Any) -> bool:
    if not isinstance(compiled_dims, str):
        raise ArgumentError(f'`compiled_dims` must be a string such as "nk", not {compiled_dims!r}')
    return "k" in compiled_dims


def _fp8_gemm(layout: str, usual_dims: str) -> Callable[..., None]:
    flips_a, flips_b = layout[0] == "t", layout[1] == "n"

    def gemm(
        a: Any,
        b: Any,
        d: Any,
        c: Any = None,
        recipe: Any = None,
        recipe_a: Any = None,
        recipe_b: Any = None,
        compiled_dims: str = usual_dims,
        disable_ue8m0_cast: bool = False,
    ) -> None:
        """`d = c + a @ b`, where `a` and `b` are pairs of FP8 values and scales."""
        operands = (
            *operand(transposed(a, "a") if flips_a else a, "a"),
            *operand(transposed(b, "b") if flips_b else b, "b"),
        )
        block = block_of(recipe, recipe_a, recipe_b)
        is_gradient = block == (1, 128) and tensor(d, "d").dtype == "f32"
        if d is None:
            raise ArgumentError("`d` must be a tensor, but is None")

        def product(adds: bool, inputs: Sequence[Any] = operands, out: Any = d) -> None:
            if is_gradient:
                ops.weight_gradient(*inputs, out=out, accumulate=adds, num_sms=settings.num_sms)
            else:
                ops.scaled_mm(*inputs, block=block, out=out, accumulate=adds, **settings.options())

        if settings.compile_mode:
            warm_up(product, operands, d, c, block)
        else:
            with_addend(product, c, d)
        if layout == "nt" and c is None and not is_gradient:
            expect_dense(operands[2], operands[3], d, block)

    gemm.__name__ = gemm.__qualname__ = f"fp8_fp4_gemm_{layout}"
    return gemm


def bf16_any_depth(a: Any, b: Any, d: Any, accumulate: bool) -> None:
    """`a @ b.T` by kernels that serve every K."""
    if 0 not in d.shape:
        _kernels.bf16_any_depth(a, b, d, ACCUMULATE=accumulate, **settings.options())


def _bf16_gemm(layout: str, usual_dims: str) -> Callable[..., None]:
    flips_a, flips_b = layout[0] == "t", layout[1] == "n"

    def gemm(a: Any, b: Any, d: Any, c: Any = None, compiled_dims: str = usual_dims) -> None:
        """`d = c + a @ b` in BF16."""
        x = transposed(a, "a") if flips_a else a
        w = transposed(b, "b") if flips_b else b
        tensor(d, "d", 2)

        def product(accumulate: bool) -> None:
            if _compiles_k_in(compiled_dims):
                ops.scaled_mm(x, None, w, None, out=d, accumulate=accumulate, **settings.options())
                if layout == "nt" and not accumulate:
                    expect_dense(w, None, d)
            else:
                expect(d, "d", (tensor(x, "a", 2).shape[0], tensor(w, "b", 2).shape[0]), *_RESULTS)
                bf16_any_depth(x, w, d, accumulate)

        with_addend(product, c, d)

    gemm.__name__ = gemm.__qualname__ = f"bf16_gemm_{layout}"
    return gemm


fp8_fp4_gemm_nt, bf16_gemm_nt = _fp8_gemm("nt", "nk"), _bf16_gemm("nt", "nk")
fp8_fp4_gemm_nn, bf16_gemm_nn = _fp8_gemm("nn", "nk"), _bf16_gemm("nn", "nk")
fp8_fp4_gemm_tn, bf16_gemm_tn = _fp8_gemm("tn", "mn"), _bf16_gemm("tn", "mn")
fp8_fp4_gemm_tt, bf16_gemm_tt = _fp8_gemm("tt", "mn"), _bf16_gemm("tt", "mn")


def fp8_gemm_nt_skip_head_mid(
    a: Any,
    b: Any,
    d: Any,
    head_splits: tuple[int, int, int],
    recipe: Any = None,
    compiled_dims: str = "nk",
    disable_ue8m0_cast: bool = False,
) -> None:
    """`a @ b.T`, whose heads of `left + right` columns go to `d` with `mid` columns between.

    `left` and `right` must be multiples of 8.
    """
    (x, x_scale), (w, w_scale) = operand(a, "a"), operand(b, "b")
    require_usual_block(block_of(recipe))
    if not isinstance(head_splits, tuple | list) or len(head_splits) != 3:
        raise ArgumentError(f"`head_splits` must be (left, mid, right), not {head_splits!r}")
    left, mid, right = (count_in("head_splits", size, 0, 2**30) for size in head_splits)
    m, n = tensor(x, "a[0]", 2).shape[0], tensor(w, "b[0]", 2).shape[0]
    if left + right == 0 or n % (left + right):
        raise ArgumentError(f"`b` has {n} rows, which are not whole heads of {left} + {right}")
    if left % 8 or right % 8:
        refuse("these `head_splits`", "left and right must be multiples of 8")
    expect(d, "d", (m, n + n // (left + right) * mid), *_RESULTS)
    if m and n:
        for inputs in layouts_to_run((x, x_scale, w, w_scale)):
            _kernels.skip_head_mid(*inputs, d, SPLITS=(left, mid, right), **settings.options())

"""The few contractions that DeepGEMM's einsums know."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ... import ops, runtime
from ...lang._sizes import cdiv
from ...ops._dense._recipe import BLOCK
from . import _kernels
from ._checks import block_of, expect, operand, refuse, tensor, transposed, with_addend
from ._settings import get_num_sms, settings
from ._warm_up import warm_up

_PROJECT, _PROJECT_BACK, _SUM = "bhr,hdr->bhd", "bhd,hdr->bhr", "bmk,bnk->mn"


def _by_head(value: Any, name: str) -> Any:
    tensor(value, name, 3)
    return value.swapaxes(0, 1)


def _sum_batch(a: Any, b: Any, d: Any, accumulate: bool) -> None:
    (batch, m, k), n = tensor(a, "a", 3).shape, tensor(b, "b", 3).shape[1]
    expect(a, "a", (batch, m, k), "bf16")
    expect(b, "b", (batch, n, k), "bf16")
    expect(d, "d", (m, n), "bf16", "f32")
    if m and n:
        # The result is small, so the batch is shared out: about 128 x 128 sums for each SM.
        parts = max(min(get_num_sms() // (cdiv(m, 128) * cdiv(n, 128)), batch), 1)
        sums = runtime.empty(d, (parts, m, n), "f32")
        _kernels.partial_batch_sums(a, b, sums, num_sms=settings.num_sms)
        _kernels.add_parts(sums, d, ACCUMULATE=accumulate, num_sms=settings.num_sms)


def _project(operands: tuple[Any, ...], d: Any, c: Any, block: tuple[int, int] = BLOCK) -> None:
    def product(adds: bool, inputs: Sequence[Any] = operands, out: Any = d) -> None:
        ops.scaled_mm(
            *inputs, out=_by_head(out, "d"), accumulate=adds, block=block, **settings.options()
        )

    if settings.compile_mode and operands[1] is not None:
        warm_up(product, operands, d, c, block)
    else:
        with_addend(product, c, d)


def einsum(expr: str, a: Any, b: Any, d: Any, c: Any = None, use_cublaslt: bool = False) -> None:
    """`d = c + einsum(expr, a, b)` in BF16.

    "bhr,hdr->bhd" and "bhd,hdr->bhr" are a batched `gemmc.ops.scaled_mm`. "bmk,bnk->mn" is two
    kernels of its own, whose sum has a fixed order.
    """
    if use_cublaslt:
        refuse("`use_cublaslt`", "gemmc does not call cuBLAS; use torch.einsum")
    if expr == _SUM:
        with_addend(lambda accumulate: _sum_batch(a, b, d, accumulate), c, d)
    elif expr in (_PROJECT, _PROJECT_BACK):
        weights = b if expr == _PROJECT else transposed(b, "b", 3)
        _project((_by_head(a, "a"), None, weights, None), d, c)
    else:
        refuse(f"the einsum {expr!r}", f"it knows {_PROJECT!r}, {_PROJECT_BACK!r} and {_SUM!r}")


def fp8_einsum(
    expr: str, a: Any, b: Any, d: Any, c: Any = None, recipe: Any = (1, 128, 128)
) -> None:
    """`d = c + einsum(expr, a, b)`, where `a` and `b` are pairs of FP8 values and scales.

    `expr` must be "bhr,hdr->bhd", which is a batched `gemmc.ops.scaled_mm`.
    """
    if expr != _PROJECT:
        refuse(f"the FP8 einsum {expr!r}", f"on Hopper DeepGEMM has only {_PROJECT!r}")
    values, scales = operand(a, "a")
    operands = (_by_head(values, "a[0]"), _by_head(scales, "a[1]"), *operand(b, "b"))
    _project(operands, d, c, block_of(recipe))

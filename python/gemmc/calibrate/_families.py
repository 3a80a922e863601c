"""The work on which the cost model is fitted: families of calls that differ only in M."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ..jit._kernel import Kernel
from ..lang._dtypes import DType, bf16, e4m3, e8m0, f32, i32, u8
from ..lang._signature import stand_in
from ..lang._sizes import cdiv
from ..ops._dense.matmul import matmul
from ..ops._quantize.quantize import quantizers
from ..ops._training.training import weight_gradient
from . import _experts, _kernels, _streaming
from ._calls import Call, Tensor, by_columns


def _operands(m: int, n: int, k: int, block: tuple[int, int] = (128, 128)) -> list[Tensor]:
    depth = cdiv(k, block[1])
    return [e4m3[m, k], by_columns(m, depth), e4m3[n, k], f32[cdiv(n, block[0]), depth]]


def _fp8(m: int, n: int, k: int, **constants: Any) -> Call:
    operands = _operands(m, n, k, constants.get("BLOCK", (128, 128)))
    return Call(matmul(False), [*operands, None, bf16[m, n], None], constants)


def _bf16(m: int, n: int, k: int) -> Call:
    return Call(matmul(False), [bf16[m, k], None, bf16[n, k], None, None, bf16[m, n], None])


def _bf16_by_rows(m: int, n: int, k: int) -> Call:
    """The weights are contiguous along N, as in `a @ b`."""
    weights = stand_in(bf16[k, n].T, "")
    return Call(matmul(False), [bf16[m, k], None, weights, None, None, bf16[m, n], None])


def _channel(m: int, n: int, k: int, fast: bool = False) -> Call:
    tensors = e4m3[m, k], f32[m, 1], e4m3[n, k], f32[n, 1], None, bf16[m, n], None
    return Call(matmul(False), tensors, {"BLOCK": (1, None), "FAST_ACCUM": fast})


def _to_fp8(m: int, n: int, k: int) -> Call:
    return Call(matmul(False), [*_operands(m, n, k), None, e4m3[m, n], by_columns(m, n // 128)])


def _gelu(m: int, n: int, k: int) -> Call:
    return Call(_kernels.linear, [*_operands(m, n, k), f32[n], bf16[m, n]], {"GELU": True})


def _bias(m: int, n: int, k: int) -> Call:
    return Call(_kernels.linear, [*_operands(m, n, k), f32[n], bf16[m, n]])


def _four_bit(dtype: DType, group: int, m: int, n: int, k: int) -> Call:
    return Call(_kernels.four_bit, [bf16[m, k], u8[n, k // 2], dtype[n, k // group], bf16[m, n]])


def _swiglu(m: int, n: int, k: int) -> Call:
    return Call(_kernels.swiglu, [*_operands(m, 2 * n, k), bf16[m, n]])


def _rope(m: int, n: int, k: int) -> Call:
    return Call(_kernels.rope, [*_operands(m, n, k), i32[m], f32[4096, 128], bf16[m, n]])


def _lora(m: int, n: int, k: int) -> Call:
    adapter = e4m3[64, k], f32[1, cdiv(k, 128)], bf16[n, 64]
    return Call(_kernels.lora, [*_operands(m, n, k), *adapter, bf16[m, n]])


def _cross_entropy(m: int, n: int, k: int) -> Call:
    return Call(_kernels.cross_entropy, [bf16[m, k], bf16[n, k], i32[m], f32[m, 32], f32[m, 32]])


def _attention(m: int, heads: int, depth: int) -> Call:
    return Call(_kernels.attention, [bf16[heads, m, depth]] * 4)


def _weight_gradient(tokens: int, m: int, n: int) -> Call:
    sides = [x for rows in (m, n) for x in (e4m3[rows, tokens], by_columns(rows, tokens // 128))]
    return Call(weight_gradient, [*sides, f32[m, n]], {"ACCUMULATE": True})


def _quantize(m: int, rows: int, k: int) -> Call:
    """With a scale for each `rows` x 128 or, if `rows` is 0, for each whole row."""
    if rows == 0:
        return Call(quantizers(False, False)[1], [bf16[m, k], e4m3[m, k], f32[m, 1]])
    tensors = bf16[m, k], e4m3[m, k], by_columns(cdiv(m, rows), k // 128)
    return Call(quantizers(False, False)[0], tensors, {"ROWS": rows})


def _streams(kernel: Kernel, *tensors: str) -> Callable[[int, int], Call]:
    """Each of `tensors` is a dtype and its dimensions, as in "bf16 mn"."""

    def make(m: int, n: int) -> Call:
        sizes, dtypes = {"m": m, "n": n}, {"bf16": bf16, "f32": f32}
        parts = (tensor.split() for tensor in tensors)
        return Call(kernel, [dtypes[name][tuple(sizes[d] for d in dims)] for name, dims in parts])

    return make


class Family(NamedTuple):
    make: Callable[..., Call]
    """Takes M, and then a shape."""
    shapes: Sequence[tuple[int, ...]]
    ms: Sequence[int]


_ALL = (1, 16, 40, 64, 128, 200, 256, 512, 700, 1024, 2048, 4096)
_USUAL = (1, 16, 64, 128, 256, 512, 1024, 4096)
_FEW = (16, 256, 4096)
# (N, K). None is in the benchmark's held-out suite.
_WEIGHTS = (
    *((2112, 7168), (24576, 1536), (32768, 512), (7168, 16384), (4096, 7168)),
    *((7168, 2048), (512, 7168), (7168, 256), (3072, 1536), (5120, 3200)),
)
_MORE = ((1536, 4096), (12288, 3072), (2048, 11008), (9216, 1024), (1024, 1024), (14336, 6144))
_FOUR_BIT = (*_WEIGHTS[4:6], _MORE[5])
# The rows of a block and K; the groups, N and K; the experts, H and F.
_QUANTIZED = ((1, 7168), (128, 7168), (0, 7168), (1, 2048), (0, 2048))
_GROUPED = ((32, 4096, 7168), (32, 7168, 2048), (6, 4096, 7168), (6, 7168, 2048))
_LAYERS = ((32, 7168, 2048), (256, 7168, 256), (128, 2048, 768))
_MATRIX, _ROWS, _TOKENS = "bf16 mn", ((256,), (1000,), (4096,), (7168,)), (16, 512, 8192)

FAMILIES = {
    "fp8": Family(_fp8, (*_WEIGHTS, *_MORE), _ALL),
    "bf16": Family(_bf16, (*_WEIGHTS, *_MORE[:3]), _USUAL),
    "bf16_by_rows": Family(_bf16_by_rows, (_WEIGHTS[5], (5000, 2000)), (16, 300, 2048)),
    "channel": Family(_channel, _WEIGHTS[::2], _USUAL),
    "channel_fast": Family(functools.partial(_channel, fast=True), _WEIGHTS, _USUAL),
    "constant": Family(functools.partial(_fp8, CONSTANT_WEIGHTS=True), _WEIGHTS[4:6], _USUAL[:5]),
    "scales32": Family(functools.partial(_fp8, BLOCK=(32, 32)), _WEIGHTS[4:6], _FEW),
    "mxfp8": Family(functools.partial(_fp8, BLOCK=(1, 32)), _WEIGHTS[4:6], _FEW),
    "mxfp4": Family(functools.partial(_four_bit, e8m0, 32), _FOUR_BIT, (16, 128, 512, 4096)),
    "int4": Family(functools.partial(_four_bit, bf16, 128), _FOUR_BIT, (16, 128, 512, 4096)),
    "bias": Family(_bias, (_WEIGHTS[1], _WEIGHTS[5], _WEIGHTS[7]), _FEW),
    "gelu": Family(_gelu, (_WEIGHTS[4], _WEIGHTS[5], _MORE[1], _MORE[3]), _FEW),
    "to_fp8": Family(_to_fp8, (_WEIGHTS[4], _WEIGHTS[5], _MORE[0], _MORE[3]), _FEW),
    "swiglu": Family(_swiglu, ((2048, 7168), (12288, 4096), (768, 2048), (6400, 5120)), _FEW),
    "rope": Family(_rope, (_WEIGHTS[4], _WEIGHTS[8], _MORE[1]), _FEW),
    "lora": Family(_lora, (_WEIGHTS[4], _WEIGHTS[5], _MORE[1]), _FEW),
    "cross_entropy": Family(_cross_entropy, ((32768, 2048), (65536, 1024)), _FEW),
    "attention": Family(_attention, ((32, 128), (64, 64), (16, 256)), (512, 4096)),
    "weight_gradient": Family(_weight_gradient, (*_WEIGHTS[4:6], (2048, 2048)), (4096,)),
    "quantize": Family(_quantize, _QUANTIZED, (16, 512, 4096, 16384)),
    "softmax": Family(_streams(_streaming.softmax, _MATRIX, _MATRIX), _ROWS, _TOKENS),
    "layer_norm": Family(
        _streams(_streaming.layer_norm, _MATRIX, "bf16 n", "bf16 n", _MATRIX), _ROWS[1:], _TOKENS
    ),
    "gate": Family(_streams(_streaming.gate, *[_MATRIX] * 3), ((768,), (5632,)), _TOKENS),
    "transpose": Family(_streams(_streaming.transpose, _MATRIX, "bf16 nm"), ((4096,),), _TOKENS),
    "column_sums": Family(_streams(_streaming.column_sums, _MATRIX, "f32 n"), _ROWS[::2], _TOKENS),
    "log_sum_exp": Family(
        _streams(_streaming.log_sum_exp, _MATRIX, "f32 m"), ((32000,),), (16, 256, 2048)
    ),
    "matrix_by_vector": Family(
        _streams(_streaming.matrix_by_vector, _MATRIX, "bf16 n", "bf16 m"), ((4096,),), _TOKENS[1:]
    ),
    "grouped": Family(_experts.grouped_product, _GROUPED, (20, 64, 192, 256, 1024)),
    "gate_and_up": Family(_experts.gate_and_up, _LAYERS, (16, 128, 1024, 4096)),
    "down": Family(_experts.down, _LAYERS, (16, 128, 1024, 4096)),
    "gate_and_up_of_pairs": Family(_experts.gate_and_up_of_pairs, _LAYERS, (1,)),
    "down_of_pairs": Family(_experts.down_of_pairs, _LAYERS, (1,)),
}

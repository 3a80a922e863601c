"""An MLP block from DeepGEMM's products, with one fused Triton kernel before each."""

import functools
from collections.abc import Callable

import deep_gemm
import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from ._data import BLOCK, cdiv, round_up
from ._mlp import EPS, Block
from ._work import Shape

# How many blocks of 128 one program of SwiGLU takes.
_SWIGLU_BLOCKS = 4


def _norm_program(
    x: tl.tensor,
    residual: tl.tensor,
    gain: tl.tensor,
    total: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    pitch: tl.tensor,
    eps: tl.tensor,
    H: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    gdc_launch_dependents()
    row, block = tl.program_id(0), tl.arange(0, BLOCKS)
    column = block[:, None] * 128 + tl.arange(0, 128)[None, :]
    place, inside = row * H + column, column < H
    gdc_wait()
    summed = tl.load(x + place, inside, 0.0) + tl.load(residual + place, inside, 0.0)
    tl.store(total + place, summed, inside)
    y = summed.to(tl.float32)
    y = y * tl.rsqrt(tl.sum(y * y) / H + eps) * tl.load(gain + column, inside, 0.0)
    scale = tl.maximum(tl.max(tl.abs(y), 1), 1e-10) / 448
    tl.store(values + place, (y / scale[:, None]).to(tl.float8e4nv), inside)
    tl.store(scales + block * pitch + row, scale, block * 128 < H)


def _swiglu_program(
    both: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    pitch: tl.tensor,
    F: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    gdc_launch_dependents()
    row, block = tl.program_id(0), tl.program_id(1) * BLOCKS + tl.arange(0, BLOCKS)
    column = block[:, None] * 128 + tl.arange(0, 128)[None, :]
    inside = column < F
    gdc_wait()
    gate = tl.load(both + row * 2 * F + column, inside, 0.0).to(tl.float32)
    up = tl.load(both + row * 2 * F + F + column, inside, 0.0).to(tl.float32)
    y = gate * tl.sigmoid(gate) * up
    scale = tl.maximum(tl.max(tl.abs(y), 1), 1e-10) / 448
    tl.store(values + row * F + column, (y / scale[:, None]).to(tl.float8e4nv), inside)
    tl.store(scales + block * pitch + row, scale, block * 128 < F)


_norm, _swiglu = triton.jit(_norm_program), triton.jit(_swiglu_program)


def variants(shape: Shape) -> dict[str, Callable[[Block], None]]:
    """With dependent launch throughout, and with none."""
    m, h, f = shape
    pitch, empty = round_up(m, 4), functools.partial(torch.empty, device="cuda")

    def quantised(k: int) -> tuple[Tensor, Tensor]:
        return empty(m, k, dtype=torch.float8_e4m3fn), empty(k // BLOCK, pitch).T[:m]

    a, hidden = quantised(h), quantised(f)
    total, both = (empty(m, n, dtype=torch.bfloat16) for n in (h, 2 * f))
    blocks, parts = triton.next_power_of_2(h // BLOCK), cdiv(f, _SWIGLU_BLOCKS * BLOCK)

    def run(pdl: bool, block: Block) -> None:
        deep_gemm.set_pdl(pdl)
        _norm[(m,)](*block[:3], total, *a, pitch, EPS, h, blocks, num_warps=8, launch_pdl=pdl)
        deep_gemm.fp8_gemm_nt(a, (block.w13, block.w13_scale), both)
        _swiglu[(m, parts)](both, *hidden, pitch, f, _SWIGLU_BLOCKS, launch_pdl=pdl)
        deep_gemm.fp8_gemm_nt(hidden, (block.w2, block.w2_scale), block.out)

    return {f"PDL {'on' if pdl else 'off'}": functools.partial(run, pdl) for pdl in (False, True)}

"""The Triton peer: a plain block-scaled GEMM with one output tile a program, moved by TMA."""

from typing import NamedTuple

import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from ._data import BLOCK, DenseSet, cdiv


class Tiling(NamedTuple):
    rows: int
    columns: int  # Divides 128, so a tile has one weight scale a K block.
    warps: int
    stages: int


def tilings(m: int) -> list[Tiling]:
    """The tilings worth trying for M rows."""
    always = [Tiling(64, 64, 4, 6), Tiling(64, 128, 4, 4)]
    return [Tiling(64, 32, 4, 8), *always] if m <= 128 else [*always, Tiling(128, 128, 8, 4)]


def _tile_program(
    a: tl.tensor_descriptor,
    b: tl.tensor_descriptor,
    out: tl.tensor_descriptor,
    a_scale: tl.tensor,
    b_scale: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    k_blocks: tl.tensor,
    a_scale_pitch: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    # Programs walk bands of 8 tile rows column by column, so neighbours share operands in L2.
    band_size = 8 * tl.cdiv(n, COLUMNS)
    band, place = tl.program_id(0) // band_size, tl.program_id(0) % band_size
    band_rows = tl.minimum(8, tl.cdiv(m, ROWS) - 8 * band)
    row = (8 * band + place % band_rows) * ROWS
    column = place // band_rows * COLUMNS

    row_scales = a_scale + tl.minimum(row + tl.arange(0, ROWS), m - 1)
    column_scale = b_scale + column // 128 * k_blocks
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for block in tl.range(k_blocks, num_stages=STAGES):
        scales = tl.load(row_scales + block * a_scale_pitch) * tl.load(column_scale + block)
        part = tl.dot(a.load([row, block * 128]), b.load([column, block * 128]).T)
        total += part * scales[:, None]
    out.store([row, column], total.to(tl.bfloat16))


_kernel = triton.jit(_tile_program, do_not_specialize=["m", "n", "k_blocks", "a_scale_pitch"])


def scaled_mm(tiling: Tiling, x: DenseSet) -> None:
    (m, k), n = x.a.shape, len(x.b)
    _kernel[(cdiv(m, tiling.rows) * cdiv(n, tiling.columns),)](
        TensorDescriptor.from_tensor(x.a, [tiling.rows, BLOCK]),
        TensorDescriptor.from_tensor(x.b, [tiling.columns, BLOCK]),
        TensorDescriptor.from_tensor(x.out, [tiling.rows, tiling.columns]),
        x.a_scale,
        x.b_scale,
        m,
        n,
        cdiv(k, BLOCK),
        x.a_scale.stride(1),
        tiling.rows,
        tiling.columns,
        tiling.stages,
        num_warps=tiling.warps,
        num_stages=tiling.stages,
    )

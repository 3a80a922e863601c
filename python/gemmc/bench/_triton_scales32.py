"""The Triton peer for 32×32 scales: one output tile a program, moved by TMA."""

from typing import NamedTuple

import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from ._data import DenseSet, cdiv


class Tiling(NamedTuple):
    rows: int
    columns: int
    blocks: int  # Of 32 along K, in one trip of the loop.
    warps: int
    stages: int
    folds: int = 0  # Multiplies the scales into FP16 operands, in place of scaling each sum.


def tilings(m: int) -> list[Tiling]:
    """The tilings worth trying for M rows."""
    if m <= 64:
        scaling = [(16, 32, 8, 4, 4), (16, 64, 4, 4, 6), (64, 32, 4, 4, 6), (64, 64, 4, 4, 4)]
        folding = [(16, 32, 8, 4, 5), (16, 32, 16, 4, 3), (16, 64, 8, 4, 4), (16, 16, 16, 2, 4)]
    else:
        scaling = [(64, 128, 1, 4, 6), (64, 128, 4, 4, 3), (128, 128, 1, 8, 6), (128, 128, 4, 8, 4)]
        scaling += [(128, 64, 2, 4, 4), (64, 64, 4, 4, 3)]
        folding = [(128, 128, 2, 4, 3), (256, 128, 2, 8, 4)]
    return [Tiling(*sizes) for sizes in scaling] + [Tiling(*sizes, 1) for sizes in folding]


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
    BLOCKS: tl.constexpr,
    STAGES: tl.constexpr,
    FOLDS: tl.constexpr,
) -> None:
    # Programs walk bands of 8 tile rows column by column, so neighbours share operands in L2.
    band_size = 8 * tl.cdiv(n, COLUMNS)
    band, place = tl.program_id(0) // band_size, tl.program_id(0) % band_size
    band_rows = tl.minimum(8, tl.cdiv(m, ROWS) - 8 * band)
    row = (8 * band + place % band_rows) * ROWS
    column = place // band_rows * COLUMNS

    row_scales = a_scale + tl.minimum(row + tl.arange(0, ROWS), m - 1)
    column_scales = b_scale + tl.minimum(column, n - 32) // 32 * k_blocks
    column_block = tl.arange(0, COLUMNS) // 32
    last_block = (n - 1 - column) // 32
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for trip in tl.range(k_blocks // BLOCKS, num_stages=STAGES):
        if FOLDS:
            blocks = trip * BLOCKS + tl.arange(0, BLOCKS)[None, :]
            left = tl.load(row_scales[:, None] + blocks * a_scale_pitch)
            own = tl.minimum(column_block, last_block)[:, None] * k_blocks
            right = tl.load(column_scales + own + blocks)
            x = a.load([row, trip * BLOCKS * 32]).to(tl.float16).reshape(ROWS, BLOCKS, 32)
            w = b.load([column, trip * BLOCKS * 32]).to(tl.float16).reshape(COLUMNS, BLOCKS, 32)
            x = (x * left.to(tl.float16)[:, :, None]).reshape(ROWS, BLOCKS * 32)
            w = (w * right.to(tl.float16)[:, :, None]).reshape(COLUMNS, BLOCKS * 32)
            total = tl.dot(x, w.T, total)
        else:
            for offset in tl.static_range(BLOCKS):
                block = trip * BLOCKS + offset
                # Scalar loads and selects let the compiler see that 32 columns share a scale.
                columns = tl.zeros((COLUMNS,), tl.float32)
                for i in tl.static_range(COLUMNS // 32):
                    scale = tl.load(column_scales + tl.minimum(i, last_block) * k_blocks + block)
                    columns = tl.where(column_block == i, scale, columns)
                rows = tl.load(row_scales + block * a_scale_pitch)
                part = tl.dot(a.load([row, block * 32]), b.load([column, block * 32]).T)
                total += part * (rows[:, None] * columns[None, :])
    out.store([row, column], total.to(tl.bfloat16))


_kernel = triton.jit(_tile_program, do_not_specialize=["m", "n", "k_blocks", "a_scale_pitch"])


def scaled_mm(tiling: Tiling, x: DenseSet) -> None:
    (m, k), n = x.a.shape, len(x.b)
    if n % 32 or k % (32 * tiling.blocks):
        raise ValueError(f"it needs N in multiples of 32, and K of {32 * tiling.blocks}")
    depth = 32 * tiling.blocks if tiling.folds else 32
    _kernel[(cdiv(m, tiling.rows) * cdiv(n, tiling.columns),)](
        TensorDescriptor.from_tensor(x.a, [tiling.rows, depth]),
        TensorDescriptor.from_tensor(x.b, [tiling.columns, depth]),
        TensorDescriptor.from_tensor(x.out, [tiling.rows, tiling.columns]),
        x.a_scale,
        x.b_scale,
        m,
        n,
        k // 32,
        x.a_scale.stride(1),
        tiling.rows,
        tiling.columns,
        tiling.blocks,
        tiling.stages,
        tiling.folds,
        num_warps=tiling.warps,
        num_stages=tiling.stages,
    )

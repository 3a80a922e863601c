"""Quantisers: FP8 values, with a scale from the largest magnitude of each block."""

# A kernel's annotations are shapes, which are not Python types.
# mypy: disable-error-code="valid-type, name-defined, type-arg, index, misc, attr-defined"

import functools
from typing import Any

import gemmc as g

G, K = g.Size("G"), g.Size("K")
ROWS, COLUMNS = g.Size("ROWS"), g.Size("COLUMNS")
fp8 = g.e4m3 | g.e5m2
real = g.bf16 | g.f16 | g.f32
# Nothing converts to E8M0, so its bytes are written as i8.
scale = g.f32 | g.i8

LARGEST = {g.e4m3: 448.0, g.e5m2: 57344.0}


def scale_for(top: g.Tile, dtype: g.DType, power_of_two: bool = False) -> g.Tile:
    """The scale that takes `top` to the largest value of `dtype`. Its reciprocal is finite."""
    exact = g.maximum(top / LARGEST[dtype], 2.0**-126)
    if not power_of_two:
        return exact
    # This adds a whole unit in the last place, except to a power of two, where it is a tie.
    unit = g.fma(exact, 2.0**-24, exact) - exact
    return g.where(unit == 0, exact, unit * 2.0**24)


def encoded(scales: g.Tile, dtype: g.DType) -> g.Tile:
    if dtype is not g.i8:
        return scales
    return g.where(scales == scales, g.round(g.log2(scales)) + 127, 255).to(g.i32)


def quantized(
    tile: g.Tile, dtype: g.DType, rows: int, columns: int, power_of_two: bool = False
) -> tuple[g.Tile, g.Tile]:
    """A tile's values, and the scale of each `rows` x `columns` of it."""
    height, width = tile.shape
    blocks = tile.reshape(height // rows, rows, width // columns, columns)
    scales = scale_for(abs(blocks).max(axis=(1, 3), keepdims=True), dtype, power_of_two)
    values = blocks * (1 / scales)
    return values.reshape(height, width), scales.reshape(height // rows, width // columns)


def load(x: g.View, batch: list[Any], m: g.Block, k: g.Block, run: int) -> g.Tile:
    """`x[m, k]`, with `run` neighbouring columns in each thread.

    From a column-major `x`, a thread then holds whole words of each row that it must store.
    """
    if run == 1:
        return x[(*batch, m, k)]
    columns = k.start + g.iota(run)[:, None] + g.iota(k.size // run)[None, :] * run
    return x[(*batch, m, columns)].transpose(0, 2, 1).reshape(m.size, k.size)


@functools.cache
def quantizers(batched: bool, column_major: bool) -> tuple[g.Kernel, g.Kernel]:
    """The kernels for blocks and for whole rows."""
    B = (G,) if batched else ()
    # Only a dimension that is compiled in is read in vectors.
    M = g.Size("M", dynamic=not column_major)
    # In a transposition, each thread of one warpgroup holds 8 rows of a run of columns.
    height, width, run = (g.auto(128), 128, 16) if column_major else (g.auto, g.auto, 1)
    threads = g.Schedule(warpgroups=1 if column_major else None)

    @g.kernel(schedule=threads)
    def quantize_blocks(
        x: real[(*B, M, K)],
        values: fp8[(*B, M, K)],
        scales: scale[(*B, g.cdiv(M, ROWS), g.cdiv(K, COLUMNS))],
        *,
        ROWS: int = 1,
        COLUMNS: int = 128,
        POWER_OF_TWO: bool = False,
    ) -> None:
        for *i, m, k in g.work(*B, g.blocks(M, height), g.blocks(K, width)):
            tile = load(x, i, m, k, run)
            small, factors = quantized(tile, values.dtype, ROWS, COLUMNS, POWER_OF_TWO)
            values[(*i, m, k)] = small
            scales[(*i, m // ROWS, k // COLUMNS)] = encoded(factors, scales.dtype)

    @g.kernel(schedule=threads)
    def quantize_rows(
        x: real[(*B, M, K)],
        values: fp8[(*B, M, K)],
        scales: scale[(*B, M, 1)],
        *,
        POWER_OF_TWO: bool = False,
        BK: Any = width,
        RUN: int = 8 if column_major else 1,
    ) -> None:
        for *i, m, _ in g.work(*B, g.blocks(M, g.auto(64) if column_major else g.auto), 1):
            top = g.var(g.full((m, 1), 0.0))
            for k in g.steps(K, BK):
                top.set(g.maximum(top, abs(load(x, i, m, k, RUN)).max(axis=1, keepdims=True)))
            factors = scale_for(top, values.dtype, POWER_OF_TWO)
            scales[(*i, m, g.span(0, 1))] = encoded(factors, scales.dtype)
            # The second pass finds the rows in the caches.
            for k in g.steps(K, BK):
                values[(*i, m, k)] = load(x, i, m, k, RUN) * (1 / factors)

    return quantize_blocks, quantize_rows

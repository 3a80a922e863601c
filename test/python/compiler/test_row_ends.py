"""Loads and stores of rows whose length is known only at run time, or that are not aligned."""

import numpy as np
import pytest
from dsl_support import BF16, assert_exact

import gemmc as g
from gemmc.ops._top_k.top_k import top_k

M, N = g.Size("M", dynamic=True), g.Size("N", dynamic=True)
Element = g.f32 | g.bf16 | g.i8


@g.kernel
def twice(x: Element[M], out: Element[M], shift: g.i32, *, SIZE=g.auto):
    for m in g.work(g.blocks(M, SIZE)):
        out[m] = x[m + 16 * shift] * 2


@pytest.mark.parametrize("dtype", [np.float32, BF16, np.int8])
@pytest.mark.parametrize(
    ("length", "shift"), [(2047, 0), (2048, 0), (4099, 0), (6143, -1), (4112, 1)]
)
def test_only_the_last_tile_minds_the_end(device, dtype, length, shift):
    x, out = (np.arange(length) % 61).astype(dtype), np.zeros(length, dtype)
    device(twice, x, out, shift, SIZE=2048)
    assert_exact(out, np.pad(np.float32(x), 16)[16 + 16 * shift :][:length] * 2)


def test_a_flat_array_moves_in_vectors():
    compiled = twice.compile(g.bf16[1 << 24], g.bf16[1 << 24], 0)
    assert "ld.global.v4" in compiled.ptx and "st.global.v4" in compiled.ptx


@pytest.mark.parametrize("width", [255, 256, 771])
def test_aligned_rows_that_end_anywhere(device, width):
    @g.kernel
    def add_one(x: g.f32[M, N], out: g.f32[M, N]):
        for m, n in g.work(g.blocks(M, 4), g.blocks(N, 256)):
            out[m, n] = x[m, n] + 1

    x = np.float32(np.arange(7 * 1024).reshape(7, 1024))
    whole = np.zeros_like(x)
    device(add_one, x[:, :width], whole[:, :width])
    assert_exact(whole[:, :width], x[:, :width] + 1)
    assert not whole[:, width:].any()


def test_a_kernel_with_no_registers_to_spare_keeps_plain_rows():
    rows = g.f32[64, 32768], None, None, g.i32[64, 2048]
    explanation = top_k.compile(*rows, WIDTHS=(16384, 4096)).explanation
    assert "irregular rows get no faster code" in explanation

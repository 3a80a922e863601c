"""Operands that reach wgmma from registers: chains of dots, 4-bit values and mixed types."""

import re

import ml_dtypes
import numpy as np
import pytest
from dsl_support import (
    BF16,
    E2M1_VALUES,
    E4M3,
    E5M2,
    E8M0,
    K,
    M,
    N,
    assert_exact,
    dequantised,
    matrices,
    nibbles,
    operand,
    powers_of_two,
    small_integers,
    unwritten,
)

import gemmc as g
from gemmc import any_dtype, bf16, e2m1, e4m3, f16, f32, i4, i8, i32, u4, u8

A1, B0, B1, R = (g.Size(name) for name in ("A1", "B0", "B1", "R"))
VALUES = {e2m1: E2M1_VALUES, i4: (np.arange(16) ^ 8) - 8.0, u4: np.arange(16.0)}


def from_registers(compiled):
    """For each wgmma, whether its 64-row operand is a list of registers."""
    return [first == "{" for first in re.findall(r"wgmma\.mma_async\S+ \{.*?\}, (.)", compiled.ptx)]


@g.kernel
def chain(
    q: any_dtype[M, 64], keys: any_dtype[N, 64], values: any_dtype[64, N], out: f32[M, 64], *, BM
):
    for m in g.work(g.blocks(M, BM)):
        acc = g.accumulator(m, 64)
        for n in g.steps(N, 64):
            scores = g.clamp(g.dot(q[m, :], keys[n, :].T, tf32=True), -8, 8)
            acc += g.dot(scores.to(q.dtype), values[:, n].T, tf32=True)
        out[m, :] = acc


@pytest.mark.parametrize(
    ("dtype", "height"), [(BF16, 128), (np.float16, 64), (E4M3, 128), (np.int8, 64)]
)
def test_one_dots_result_feeds_the_next_from_its_registers(device, dtype, height):
    arrays, (q, keys, values) = matrices((70, 64), (208, 64), (64, 208), dtype=dtype)
    out = unwritten((70, 64))
    device(chain, *arrays, out, BM=height)
    assert_exact(out, np.clip(q @ keys.T, -8, 8) @ values.T)
    compiled = chain.compile(*arrays, out, BM=height)
    assert set(from_registers(compiled)) == {False, True}
    assert "changes hands" not in compiled.explanation


@g.kernel
def product(
    a: any_dtype[M, K], b: any_dtype[N, K], out: any_dtype[M, N], *, TILE=(64, 64, 128), TF32=False
):
    for m, n in g.work(g.blocks(M, TILE[0]), g.blocks(N, TILE[1])):
        acc = g.accumulator(m, n, dtype=out.dtype)
        for k in g.steps(K, TILE[2]):
            acc += g.dot(a[m, k], b[n, k].T, tf32=TF32)
        out[m, n] = acc


@pytest.mark.parametrize("tile", [(128, 128, 128), (64, 40, 64), (16, 64, 128)], ids=str)
def test_int8_sums_are_exact_beyond_f32(device, tile):
    rng = np.random.default_rng(0)
    a, b = (rng.integers(100, 128, (rows, 1600), np.int8) for rows in (70, 72))
    b[::2] *= -1
    out = unwritten((70, 72), np.int32)
    device(product, a, b, out, TILE=tile)
    assert abs(out).min() > 2**24
    np.testing.assert_array_equal(out, a.astype(np.int64) @ b.T.astype(np.int64))


@pytest.mark.parametrize("transposed", [False, True])
def test_tf32_ignores_the_low_13_bits(device, transposed):
    rng = np.random.default_rng(0)
    a, b = small_integers(rng, (70, 104), np.float32), rng.uniform(1, 2, (72, 104)).astype("f4")
    out = unwritten((70, 72))
    device(product, a, np.asfortranarray(b) if transposed else b, out, TILE=(64, 64, 32), TF32=True)
    assert_exact(out, a.astype(float) @ (b.view(np.uint32) & 0xFFFFE000).view(np.float32).T)


@pytest.mark.parametrize(
    "dtypes", [(BF16, E4M3), (np.float16, E5M2), (np.int8, BF16), (np.float16, np.uint8)], ids=str
)
def test_mixed_operands_are_converted_in_registers(device, dtypes):
    rng = np.random.default_rng(0)
    a, b = small_integers(rng, (70, 208), dtypes[0]), small_integers(rng, (72, 208), dtypes[1])
    out = unwritten((70, 72))
    device(product, a, b, out)
    assert_exact(out, a.astype(float) @ b.astype(float).T)
    assert all(from_registers(product.compile(a, b, out)))


@pytest.mark.parametrize("tile", [(128, 128), (16, 64)], ids=str)
def test_fp8_that_is_not_contiguous_along_k(device, tile):
    @g.kernel
    def backward(
        a: e4m3[M, K], a_scale: f32[M, A1], b: e4m3[K, N], b_scale: f32[B0, B1], out: f32[M, N]
    ):
        x, w = g.scaled(a, a_scale, (1, 128)), g.scaled(b, b_scale, (128, 128))
        for m, n in g.work(g.blocks(M, tile[0]), g.blocks(N, tile[1])):
            acc = g.accumulator(m, n)
            for k in g.steps(K, 128):
                acc += g.dot(x[m, k], w[k, n])
            out[m, n] = acc

    rng = np.random.default_rng(0)
    *a, x = operand(rng, (70, 336), (1, 128))
    *b, w = operand(rng, (336, 208), (128, 128))
    out = unwritten((70, 208))
    device(backward, *a, *b, out)
    assert_exact(out, x @ w)
    compiled = backward.compile(*a, *b, out)
    assert all(from_registers(compiled))
    assert re.search(r"ldmatrix\S+\.trans", compiled.ptx)
    assert re.search("`b` loads by tma", compiled.explanation)


@pytest.mark.parametrize("dtype", VALUES, ids=str)
@pytest.mark.parametrize("to", [e4m3, bf16, f16, f32], ids=str)
def test_every_pair_of_codes_converts_exactly(device, dtype, to):
    @g.kernel
    def expand(codes: u8[8, 256], out: to[8, 512]):
        for _ in g.work(1):
            out[:, :] = g.packed(codes, dtype)[:, :]

    codes = np.random.default_rng(0).permuted(
        np.tile(np.arange(256, dtype=np.uint8), (8, 1)), axis=1
    )
    out = unwritten((8, 512), g.runtime.numpy_dtype(to.name))
    device(expand, codes, out)
    expected = VALUES[dtype][nibbles(codes)]
    assert_exact(out, expected)
    assert (np.signbit(out.astype(float)) == np.signbit(expected)).all()


@pytest.mark.parametrize("dtype", VALUES, ids=str)
def test_packed_words_odd_starts_and_another_axis(device, dtype):
    @g.kernel
    def expand(rows: u8[8, 32], columns: i32[4, 8], out: f32[2, 8, 32]):
        for _ in g.work(1):
            out[0] = g.packed(rows, dtype)[:, 3:35]
            out[1] = g.packed(columns, dtype, axis=0)[:, :].T

    rng = np.random.default_rng(0)
    rows, columns = rng.integers(0, 256, (8, 32), np.uint8), rng.integers(0, 256, (8, 16), np.uint8)
    out = unwritten((2, 8, 32))
    device(expand, rows, columns.view(np.int32).T.copy(), out)
    assert_exact(out, VALUES[dtype][[nibbles(rows)[:, 3:35], nibbles(columns)]])


@g.kernel
def four_bit(
    a: any_dtype[M, K],
    a_scale: f32[M, A1] | None,
    b: u8[N, K // 2],
    b_scale: any_dtype[N, B1] | None,
    out: any_dtype[M, N],
    *,
    DTYPE,
    TILE,
    BLOCK=32,
    ZEROS=None,
):
    x, w = a if a_scale is None else g.scaled(a, a_scale, (1, 128)), g.packed(b, DTYPE)
    w = w if b_scale is None else g.scaled(w, b_scale, (1, BLOCK), zeros=ZEROS)
    for m, n in g.work(g.blocks(M, TILE[0]), g.blocks(N, TILE[1])):
        acc = g.accumulator(m, n, dtype=out.dtype)
        for k in g.steps(K, TILE[2]):
            acc += g.dot(x[m, k], w[n, k].T)
        out[m, n] = acc


@pytest.mark.parametrize(
    ("rows", "scales", "constants", "schedule"),
    [
        (E4M3, E8M0, {"DTYPE": e2m1, "TILE": (16, 64, 512)}, {"warpgroups": 4}),
        (E4M3, E8M0, {"DTYPE": e2m1, "TILE": (8, 128, 256)}, {"split_k": 2}),
        (E4M3, E8M0, {"DTYPE": e2m1, "TILE": (128, 128, 128)}, {}),
        (E4M3, BF16, {"DTYPE": u4, "TILE": (32, 64, 256), "ZEROS": 8, "BLOCK": 128}, {}),
        (BF16, E8M0, {"DTYPE": e2m1, "TILE": (16, 64, 256)}, {"warpgroups": 2}),
        (BF16, E8M0, {"DTYPE": e2m1, "TILE": (128, 128, 128)}, {"in_flight": 1}),
        (BF16, E4M3, {"DTYPE": e2m1, "TILE": (16, 128, 256), "BLOCK": 16}, {}),
        (BF16, BF16, {"DTYPE": u4, "TILE": (16, 64, 256), "ZEROS": 8}, {"warpgroups": 2}),
        (np.float16, E8M0, {"DTYPE": e2m1, "TILE": (16, 64, 128)}, {}),
        (np.float16, None, {"DTYPE": i4, "TILE": (64, 64, 128)}, {}),
        (np.int8, None, {"DTYPE": i4, "TILE": (16, 64, 256)}, {"warpgroups": 2}),
        (np.int8, BF16, {"DTYPE": i4, "TILE": (16, 64, 256), "BLOCK": 64}, {}),
    ],
    ids=lambda value: getattr(value, "__name__", str(value)),
)
def test_four_bit_weights(device, rows, scales, constants, schedule):
    rng, block, depth = np.random.default_rng(0), constants.get("BLOCK", 32), 640 + 64
    a, a_scale, x = operand(rng, (20, depth), (1, 128))
    if rows is not E4M3:
        a, a_scale, x = a.astype(np.float32).astype(rows), None, a.astype(float)
    b = rng.integers(0, 256, (136, depth // 2), np.uint8)
    w, b_scale = VALUES[constants["DTYPE"]][nibbles(b)] - constants.get("ZEROS", 0), None
    if scales:
        b_scale = powers_of_two(rng, (136, g.cdiv(depth, block)), scales)
        w = dequantised(w, b_scale, (1, block))
    out = unwritten((20, 136), np.int32 if rows is np.int8 and not scales else np.float32)
    arguments, keywords = (
        (a, a_scale, b, b_scale, out),
        {"schedule": g.Schedule(**schedule), **constants},
    )
    device(four_bit, *arguments, **keywords)
    assert_exact(out, x @ w.T)
    compiled = four_bit.compile(*arguments, **keywords)
    assert all(from_registers(compiled))


@pytest.mark.parametrize("dtype", [e4m3, bf16], ids=str)
def test_an_interleaved_weight_is_read_in_whole_words(device, dtype):
    @g.kernel
    def reordered(a: dtype[M, K], b: u8[N, K // 2], b_scale: u8[N, K // 32], out: f32[M, N]):
        x, w = g.scratch(dtype[M, K]), g.scaled(g.packed(b, e2m1), b_scale, (1, 32))
        for m, k in g.work(g.blocks(M, 8), g.blocks(K, 128)):
            x[m, k] = g.interleave(a[m, k], dtype)
        for m, n in g.work(g.blocks(M, 16), g.blocks(N, 64)):
            acc = g.accumulator(m, n)
            for k in g.steps(K, 256):
                acc += g.dot(x[m, k], g.interleave(w[n, k], dtype).T)
            out[m, n] = acc

    rng = np.random.default_rng(0)
    a = small_integers(rng, (20, 352), g.runtime.numpy_dtype(dtype.name))
    b, scales = rng.integers(0, 256, (72, 176), np.uint8), powers_of_two(rng, (72, 11), E8M0)
    arguments = a, b, scales.view(np.uint8), unwritten((20, 72))
    device(reordered, *arguments)
    w = dequantised(E2M1_VALUES[nibbles(b)], scales, (1, 32))
    assert_exact(arguments[-1], a.astype(float) @ w.T)
    assert "ldmatrix" in reordered.compile(*arguments).ptx


def test_interleaving_loses_the_place_of_padding_within_a_run():
    @g.kernel
    def summing(x: f32[64], stop: i32, out: f32[1]):
        for _ in g.work(1):
            out[:] = g.interleave(x[g.span(0, 64, stop=stop)], bf16).sum()

    with pytest.raises(g.CompileError, match="may hold padding, whose place was lost"):
        summing.mlir(f32[64], 40, f32[1])


@pytest.mark.parametrize(
    ("to", "least", "most", "is_stepped"),
    [(e4m3, -5, 6, True), (e4m3, -6, 6, False), (e4m3, -5, 7, False), (g.e5m2, -13, 13, True)],
    ids=str,
)
def test_a_power_of_two_in_fp8s_normal_range_only_steps_a_table(
    device, to, least, most, is_stepped
):
    @g.kernel
    def expand(codes: u8[32, 128], powers: i32[32, 8], out: to[32, 256]):
        for _ in g.work(1):
            scales = (g.clamp(powers[:, :], least, most) + 127 << 23).bitcast(f32)
            out[:, :] = g.scaled(g.packed(codes, e2m1)[:, :], scales, (1, 32)).to(to)

    codes = np.tile(np.arange(256, dtype=np.uint8), 16).reshape(32, 128)
    powers = np.arange(-16, 16, dtype=np.int32).repeat(8).reshape(32, 8)
    out = unwritten((32, 256), g.runtime.numpy_dtype(to.name))
    device(expand, codes, powers, out)
    exact = E2M1_VALUES[nibbles(codes)] * np.exp2(powers.clip(least, most)).repeat(32, 1)
    top = float(ml_dtypes.finfo(out.dtype).max)
    assert_exact(out, exact.clip(-top, top).astype(out.dtype).astype(float))
    assert ("cvt.rn.satfinite" not in expand.compile(codes, powers, out).ptx) == is_stepped


def test_warpgroups_share_out_k_unless_the_bits_must_not_depend_on_the_batch():
    arguments = bf16[16, 7168], None, u8[4096, 3584], u8[4096, 224], f32[16, 4096]

    def explain(**options):
        return four_bit.compile(
            *arguments, DTYPE=e2m1, TILE=(16, g.auto, g.auto), **options
        ).explanation

    assert "share out K" in explain()
    assert "share out K" not in explain(batch_invariant=True)


def test_a_converted_matrix_that_tma_cannot_take_gets_a_warning():
    with pytest.warns(UserWarning, match="`b` is loaded the slow way"):
        product.compile(bf16[64, 200], e4m3[64, 200], f32[64, 64])


def test_scaled_tiles_that_are_computed(device):
    @g.kernel
    def quantising(a: bf16[M, K], b: e4m3[N, K], b_scale: f32[B0, B1], out: f32[M, N]):
        w = g.scaled(b, b_scale, (128, 128))
        for m, n in g.work(g.blocks(M, 64), g.blocks(N, 64)):
            acc = g.accumulator(m, n)
            for k in g.steps(K, 128):
                blocks = a[m, k].reshape(m, 2, 64)
                top = abs(blocks).max(axis=2, keepdims=True)
                values = (blocks / top).to(e4m3).reshape(m, k)
                acc += g.dot(g.scaled(values, top.reshape(m, 2), (1, 64)), w[n, k].T)
            out[m, n] = acc

    rng = np.random.default_rng(0)
    *_, x = operand(rng, (70, 256), (1, 64))
    *b, w = operand(rng, (72, 256), (128, 128))
    out = unwritten((70, 72))
    device(quantising, x.astype(BF16), *b, out)
    assert_exact(out, x @ w.T)


def test_unsigned_bytes_and_bitcasts(device):
    @g.kernel
    def casts(codes: u8[256], reals: f32[256], out: f32[3, 256], high: u8[256]):
        for _ in g.work(1):
            out[0], out[1], out[2] = codes[:], codes[:].bitcast(i8), codes[:].bitcast(e4m3)
            high[:] = reals[:].bitcast(i32) >> 24

    codes, reals = np.arange(256, dtype=np.uint8), np.linspace(-9, 9, 256, dtype=np.float32)
    out, high = unwritten((3, 256)), np.zeros(256, np.uint8)
    device(casts, codes, reals, out, high)
    assert_exact(
        out, [codes.view(t).astype(float) for t in (np.uint8, np.int8, ml_dtypes.float8_e4m3fn)]
    )
    np.testing.assert_array_equal(high, reals.view(np.uint8)[3::4])


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda b, s: g.packed(s, e2m1), "u8, i8 or i32, not the tensor `s` of f32"),
        (lambda b, s: g.packed(b, e4m3), "reads e2m1, i4 or u4, not e4m3"),
        (lambda b, s: g.packed(b, u4, axis=2), "has no dimension 2"),
        (lambda b, s: g.packed(b, u4).__setitem__((0, 0), 1), "is only read"),
        (lambda b, s: s[:, :].to(e2m1), "nothing converts to it"),
        (lambda b, s: s[:, :].bitcast(bf16), "differ in width"),
        (lambda b, s: e2m1[4, 4], r"annotate it as u8\[N, K // 2\]"),
        (lambda b, s: g.scaled(g.packed(b, u4), s, (1, 2), zeros=16), "from 0 to 15"),
        (lambda b, s: g.scaled(g.packed(b, i4), s, (1, 2), zeros=8), "only a tensor of u4"),
        (lambda b, s: g.scaled(b[:, :], s[:, :3], (1, 32)), "must be whole blocks of"),
        (lambda b, s: g.interleave(s[:, :], f32), "a type of 8 or 16 bits, not in f32"),
        (lambda b, s: g.interleave(s[:, :48], bf16), "a last dimension of whole 32s"),
        (lambda b, s: g.dot(s[:, :], s[:, :].to(bf16)), "tf32=True"),
    ],
)
def test_refusals(mistake, message):
    @g.kernel
    def wrong(b: u8[64, 64], s: f32[64, 64]):
        for _ in g.work(1):
            mistake(b, s)

    with pytest.raises(g.CompileError, match=message):
        wrong.mlir(u8[64, 64], f32[64, 64])

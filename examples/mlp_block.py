"""A transformer's MLP block as one function: residual and RMSNorm, gate and up, and down."""

import numpy as np
from support import BF16, E4M3, quantised, run

import gemmc as g
from gemmc import bf16, cdiv, e4m3, f32

M, H, F = g.Size("M", dynamic=True), g.Size("H"), g.Size("F")


def to_fp8(tile):
    """Values, and a scale for each 128 columns of each row."""
    rows, columns = tile.shape
    groups = tile.reshape(rows, columns // 128, 128)
    scales = g.maximum(abs(groups).max(axis=2, keepdims=True), 1e-30) / 448
    return (groups * (1 / scales)).reshape(rows, columns), scales.reshape(rows, columns // 128)


@g.kernel
def mlp_block(
    x: bf16[M, H],
    residual: bf16[M, H],
    gain: bf16[H],
    w2: g.constant(e4m3[H, F]),
    w2_scale: g.constant(f32[cdiv(H, 128), cdiv(F, 128)]),
    w13: g.constant(e4m3[2 * F, H]),
    w13_scale: g.constant(f32[cdiv(2 * F, 128), cdiv(H, 128)]),
    out: bf16[M, H],
):
    y, y_scale = g.scratch(e4m3[M, H]), g.scratch(f32[M, cdiv(H, 128)])
    z, z_scale = g.scratch(e4m3[M, F]), g.scratch(f32[M, cdiv(F, 128)])
    for m in g.work(g.blocks(M, 1), schedule=g.Schedule(warpgroups=2)):
        residual[m, :] = total = (x[m, :] + residual[m, :]).to(bf16)
        y[m, :], y_scale[m, :] = to_fp8(total * g.rsqrt((total**2).sum() / H + 1e-6) * gain[:])
    a, b = g.scaled(y, y_scale, (1, 128)), g.scaled(w13, w13_scale, (128, 128))
    for m, f in g.work(g.blocks(M), g.blocks(F, 128)):
        gate, up = g.accumulator(m, f), g.accumulator(m, f)
        for k in g.steps(H, g.auto):
            gate += g.dot(a[m, k], b[f, k].T)
            up += g.dot(a[m, k], b[f + F, k].T)
        z[m, f], z_scale[m, f // 128] = to_fp8(g.silu(gate) * up)
    a, b = g.scaled(z, z_scale, (1, 128)), g.scaled(w2, w2_scale, (128, 128))
    for m, h in g.work(g.blocks(M), g.blocks(H)):
        acc = g.accumulator(m, h)
        for k in g.steps(F, g.auto):
            acc += g.dot(a[m, k], b[h, k].T)
        out[m, h] = acc


def rounded_to_fp8(x):
    groups = x.reshape(len(x), -1, 128)
    scales = abs(groups).max(axis=2, keepdims=True) / 448
    return ((groups / scales).astype(E4M3).astype(np.float64) * scales).reshape(x.shape)


def main(run=run):
    rng = np.random.default_rng(0)
    x, residual = rng.standard_normal((2, 5, 256)).astype(BF16)
    gain, out = np.full(256, 0.5, BF16), np.zeros((5, 256), BF16)
    *w2, down = quantised(rng, 256, 384, 128)
    *w13, gate_and_up = quantised(rng, 2 * 384, 256, 128)
    total = (x + residual).astype(np.float64)
    run(mlp_block, x, residual, gain, *w2, *w13, out)

    normed = 0.5 * total / np.sqrt((total**2).mean(axis=1, keepdims=True) + 1e-6)
    gate, up = np.split(rounded_to_fp8(normed) @ gate_and_up.T, 2, axis=1)
    expected = rounded_to_fp8(gate / (1 + np.exp(-gate)) * up) @ down.T
    # A value on the border between two FP8 numbers may round either way.
    error = np.linalg.norm(out.astype(np.float64) - expected) / np.linalg.norm(expected)
    assert error < 0.02 and (residual == total).all(), error
    print(f"the results agree with NumPy, to {error:.1%}")
    return residual


if __name__ == "__main__":
    main()

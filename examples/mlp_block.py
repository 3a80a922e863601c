"""Tutorial: a transformer's MLP block as one function of four stages."""

# %% [markdown]
# # A whole MLP
#
# This tutorial writes the second half of a transformer's layer as one function: add the residual,
# normalise, project to gate and up, apply SwiGLU, and project down. It builds on
# [the first tutorial](bias_gelu.py), and runs as `.venv/bin/python examples/mlp_block.py`.
#
# ## Where to cut
#
# A tile of a product needs whole rows of its input, which many other items wrote. Items have no
# order, so the work must be cut there, into several `work` loops, or *stages*. SwiGLU could be the
# first product's epilogue, but each item would then need all 128 columns that share a scale, of
# both gate and up. That leaves most SMs idle in a narrow layer, so it has a stage of its own.
#
# RMSNorm seems to need whole rows too. But it only multiplies each row by one number, which changes
# no FP8 value and commutes with the product. So the first stage just notes its sums of squares,
# and the third applies them.
#
# Code that stages share is a plain function. Tracing runs it, so a call costs nothing.

# %%
import math

import numpy as np
from support import BF16, E4M3, quantised, race, run

import gemmc as g
from gemmc import bf16, cdiv, e4m3, f32

M, H, F = g.Size("M", dynamic=True), g.Size("H"), g.Size("F")


def to_fp8(tile):
    """Values within E4M3's range, and a scale for each 128 columns of each row."""
    rows, columns = tile.shape
    groups = tile.reshape(rows, columns // 128, 128)
    scales = g.maximum(abs(groups).max(axis=2, keepdims=True), 1e-30) / 448
    return (groups * (1 / scales)).reshape(rows, columns), scales.reshape(rows, columns // 128)


def project(rows, row_scales, weights, weight_scales, out):
    """A whole stage: `out = rows @ weights.T`."""
    a, b = g.scaled(rows, row_scales, (1, 128)), g.scaled(weights, weight_scales, (128, 128))
    for m, n in g.work(g.blocks(M), g.blocks(weights.shape[0])):
        acc = g.accumulator(m, n)
        for k in g.steps(weights.shape[1], g.auto):
            acc += g.dot(a[m, k], b[n, k].T)
        out[m, n] = acc


# %% [markdown]
# ## The kernel
#
# `g.scratch` makes the tensors that pass from one stage to the next. They live for one call, and
# the caller never sees them. `w13` holds the gate's weights above those of the up projection.


# %%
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
    both, squares = g.scratch(bf16[M, 2 * F]), g.scratch(f32[M, cdiv(H, 1024)])

    for m, h in g.work(g.blocks(M), g.blocks(H, 1024)):
        residual[m, h] = total = (x[m, h] + residual[m, h]).to(bf16)
        y[m, h], y_scale[m, h // 128] = to_fp8(total * gain[h])
        squares[m, h.index] = (total**2).sum(axis=h)
    project(y, y_scale, w13, w13_scale, both)
    for m, f in g.work(g.blocks(M), g.blocks(F)):
        norm = g.rsqrt(squares[m, :].sum(axis=1) / H + 1e-6)
        z[m, f], z_scale[m, f // 128] = to_fp8(g.silu(both[m, f] * norm) * both[m, f + F] * norm)
    project(z, z_scale, w2, w2_scale, out)


# %% [markdown]
# - The first stage updates `residual` in place.
# - `f + F` is the block `f`, shifted to the up projection's rows. `f // 128` is the block of
#   scales that `f` covers.
# - Each stage is a launch, with tiles and a schedule of its own, and starts while the one before
#   is ending. `g.constant` promises that no running kernel writes the weights, so a product loads
#   them meanwhile. That matters with few tokens, when a stage takes only microseconds.
# - To its caller this is still one kernel: one call, one custom op and one
#   [export](../docs/export.md).
#
# ## Check it
#
# The reference must round where the kernel does, or that rounding would hide a mistake.


# %%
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

    both = (rounded_to_fp8(0.5 * total) @ gate_and_up.T).astype(BF16)
    gate, up = np.split(both / np.sqrt((total**2).mean(axis=1, keepdims=True) + 1e-6), 2, axis=1)
    expected = rounded_to_fp8(gate / (1 + np.exp(-gate)) * up) @ down.T
    # A value on the border between two FP8 numbers may round either way.
    error = np.linalg.norm(out.astype(np.float64) - expected) / np.linalg.norm(expected)
    assert error < 0.02 and (residual == total).all(), error
    print(f"the results agree with NumPy, to {error:.1%}")
    return residual


# %% [markdown]
# ## Time it
#
# These are the sizes of Llama 3 8B, when it decodes and when it reads a prompt. The same source
# serves both, with other tiles. `x` is zero only so that repeated calls leave `residual` alone.


# %%
def contenders(device, m=4, h=128, f=128):
    import torch
    from torch.nn.functional import rms_norm, silu

    residual, w2, w13 = (
        torch.randn(shape, device=device, dtype=torch.bfloat16) / math.sqrt(shape[1])
        for shape in ((m, h), (h, f), (2 * f, h))
    )
    x, gain, out = torch.zeros_like(residual), residual.new_ones(h), torch.empty_like(residual)
    weights = *g.ops.quantize(w2, block=(128, 128)), *g.ops.quantize(w13, block=(128, 128))
    if device == "cuda":
        torch.cuda.synchronize()  # Keeps the promise of `g.constant`.

    def fused():
        mlp_block(x, residual, gain, *weights, out)
        return out

    def eager():
        gate, up = (rms_norm(x + residual, (h,), gain, 1e-6) @ w13.T).chunk(2, dim=1)
        return (silu(gate) * up) @ w2.T

    return {"this kernel": fused, "PyTorch in BF16": eager}


if __name__ == "__main__":
    main()
    for tokens in (16, 4096):
        race(contenders, m=tokens, h=4096, f=14336)

# %% [markdown]
# ## Go further
#
# [Stages](../docs/dsl.md#stages) has the rules for scratch tensors. The library's
# [expert layer](../python/gemmc/ops/_moe/layer.py) is the same idea, with routing in front.

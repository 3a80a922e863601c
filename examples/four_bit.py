"""Tutorial: a linear layer with 4-bit weights, in MXFP4 and in INT4 with zero points."""

# %% [markdown]
# # 4-bit weights
#
# When a model decodes, a product has few rows, and takes as long as its weights take to come from
# memory. Weights of 4 bits are a quarter of the bytes of BF16. Hopper's tensor cores cannot
# multiply them, though, so the kernel must widen each weight as fast as memory delivers it.
#
# This tutorial writes that kernel for two formats. It builds on
# [the first tutorial](bias_gelu.py), and runs as `.venv/bin/python examples/four_bit.py`.
#
# ## MXFP4
#
# A weight is an E2M1 number, one of ±0, 0.5, 1, 1.5, 2, 3, 4 and 6. A byte holds two, the first in
# its low bits. Each 32 along K share a scale, which is a power of two.
#
# The kernel takes the bytes as they are. `g.packed` reads them as an N × K tensor of E2M1, and
# `g.scaled` attaches the scales. The loop is that of any other product.

# %%
import ml_dtypes
import numpy as np
from support import BF16, check, race, run

import gemmc as g
from gemmc import bf16, e2m1, e8m0, u4, u8

M, N, K = g.Size("M", dynamic=True), g.Size("N"), g.Size("K")


def multiply(x, w, out):
    for m, n in g.work(g.blocks(M), g.blocks(N)):
        acc = g.accumulator(m, n)
        for k in g.steps(K, g.auto):
            acc += g.dot(x[m, k], w[n, k].T)
        out[m, n] = acc


@g.kernel
def mxfp4(x: bf16[M, K], codes: u8[N, K // 2], scales: e8m0[N, K // 32], out: bf16[M, N]):
    multiply(x, g.scaled(g.packed(codes, e2m1), scales, (1, 32)), out)


# %% [markdown]
# ## INT4 with zero points
#
# In GPTQ's and AWQ's schemes a weight is `(code - zero) * scale`, with a scale and a 4-bit zero
# point for each 128 along K. Only the description of the weights changes, so the kernels share
# their loop. Those checkpoints order their codes otherwise; here they lie along K, as above.


# %%
@g.kernel
def int4(
    x: bf16[M, K],
    codes: u8[N, K // 2],
    scales: bf16[N, K // 128],
    zeros: u8[N, K // 256],
    out: bf16[M, N],
):
    multiply(x, g.scaled(g.packed(codes, u4), scales, (1, 128), zeros=g.packed(zeros, u4)), out)


# %% [markdown]
# ## Check them
#
# The compiler never rounds a weight. It multiplies a scale into the weights only if BF16 holds
# every product, as it does for a power of two, and otherwise scales each block's sum in FP32. So
# the results differ from NumPy's only as `out` is rounded.

# %%
E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def pack(codes):
    return codes[:, 0::2] | codes[:, 1::2] << 4


def main(run=run):
    rng = np.random.default_rng(0)
    x, out = rng.integers(-2, 3, (5, 512)).astype(BF16), np.zeros((5, 200), BF16)
    codes = rng.integers(0, 16, (200, 512), np.uint8)

    scales = np.exp2(rng.integers(-4, 0, (200, 512 // 32)))
    run(mxfp4, x, pack(codes), scales.astype(ml_dtypes.float8_e8m0fnu), out)
    check(out, x.astype(np.float64) @ (E2M1[codes] * scales.repeat(32, 1)).T)

    scales = rng.integers(1, 8, (200, 512 // 128)) / 64
    zeros = rng.integers(0, 16, scales.shape, np.uint8)
    run(int4, x, pack(codes), scales.astype(BF16), pack(zeros), out)
    weights = (codes.astype(np.float64) - zeros.repeat(128, 1)) * scales.repeat(128, 1)
    check(out, x.astype(np.float64) @ weights.T)
    return out


# %% [markdown]
# ## Read the explanation


# %%
def explain(m=16, n=28672, k=8192):
    return mxfp4.compile(bf16[m, k], u8[n, k // 2], e8m0[n, k // 32], bf16[m, n]).explanation


# %% [markdown]
# wgmma can take one operand from registers: the one with 64 rows. The compiler builds on that:
#
# - `swap = true`: it computes the transposed product, so that the weights are that operand. The
#   few tokens go on the other side, which can be as narrow as 8.
# - `loads by tma`: the packed bytes go to shared memory as they are.
# - `registers`: threads read the bytes, widen them a word at a time, and hand them to wgmma. The
#   widened weights are never stored.
#
# ## Time it
#
# These are the gate and up projections of Llama 3 70B. Even in 4 bits they do not fit in L2.


# %%
def contenders(device, m=4, n=64, k=512):
    import torch

    x = torch.randn(m, k, device=device, dtype=torch.bfloat16)
    codes = torch.randint(16, (n, k), device=device, dtype=torch.uint8)
    exponents = torch.randint(120, 124, (n, k // 32), device=device, dtype=torch.uint8)
    values = torch.tensor(E2M1, device=device, dtype=x.dtype)[codes.int()]
    wide = values * torch.exp2(exponents.to(x.dtype) - 127).repeat_interleave(32, dim=1)
    packed, scales, out = pack(codes), exponents.view(torch.float8_e8m0fnu), x.new_empty(m, n)

    def fused():
        mxfp4(x, packed, scales, out)
        return out

    return {"this kernel": fused, "PyTorch in BF16": lambda: x @ wide.T}


if __name__ == "__main__":
    main()
    print(explain())
    race(contenders, m=16, n=28672, k=8192)

# %% [markdown]
# ## Go further
#
# With thousands of rows the tensor cores are the limit, and 4 bits save memory but not time.
# [Operands](../docs/operands.md) has the other formats, and products of 4-bit weights with FP8 or
# INT8 activations. For a checkpoint's weights, [`ops.linear`](../docs/weights.md) is ready-made.

"""Tutorial: a block-scaled FP8 linear layer, with its bias and GELU fused."""

# %% [markdown]
# # A block-scaled GEMM with a fused epilogue
#
# This tutorial computes `gelu(a @ b.T + bias)` from FP8 operands in one kernel, checks it, reads
# what the compiler made of it, and times it. It runs as `.venv/bin/python examples/bias_gelu.py`,
# on the emulator if there is no GPU. Its few helpers are in [`support.py`](support.py).
#
# ## The format
#
# E4M3 has three bits of mantissa and reaches only 448, so one outlier would ruin a tensor that
# had one scale. Models such as DeepSeek-V3 therefore keep an FP32 scale for each 1 × 128 of the
# activations and each 128 × 128 of the weights. The scales change along K, so they cannot wait
# for the end: the sum over each 128 elements must be scaled before it is added to the rest.
#
# ## The kernel
#
# A `Size` takes its value from the arguments. N and K belong to the model, and are compiled in.
# M counts tokens and changes with every call, so it is `dynamic`.

# %%
import math

import numpy as np
from support import BF16, check, quantised, race, run

import gemmc as g
from gemmc import bf16, cdiv, e4m3, f32

M, N, K = g.Size("M", dynamic=True), g.Size("N"), g.Size("K")


@g.kernel
def linear_gelu(
    a: e4m3[M, K],
    a_scale: f32[M, cdiv(K, 128)],
    b: e4m3[N, K],
    b_scale: f32[cdiv(N, 128), cdiv(K, 128)],
    bias: f32[N],
    out: bf16[M, N],
):
    x, w = g.scaled(a, a_scale, (1, 128)), g.scaled(b, b_scale, (128, 128))
    for m, n in g.work(g.blocks(M), g.blocks(N)):
        acc = g.accumulator(m, n)
        for k in g.steps(K, g.auto):
            acc += g.dot(x[m, k], w[n, k].T)
        out[m, n] = g.gelu(acc + bias[n])


# %% [markdown]
# - `g.scaled` pairs a tensor with its scales, and `g.dot` applies them to each block's sum.
# - `g.work` cuts the result into tiles, which run in any order on any SM. `m` and `n` are *blocks*
#   of coordinates, which index as slices do. They have no size here, so the compiler picks one.
# - `g.steps` runs in order. The compiler loads its tiles several iterations ahead.
# - The last line is the *epilogue*. It works on the accumulator in registers, so the product
#   never goes to memory. `bias[n]` lines up with the columns, because both run along `n`.
#
# ## Check it
#
# Neither 133 nor 200 fills whole tiles, yet the kernel has no masks: a load outside a tensor
# gives zero, and a store outside it is dropped. `run` calls the kernel on the GPU, or inside
# `g.emulate()`, which runs the same PTX on the CPU and also looks for races.


# %%
def main(run=run):
    rng = np.random.default_rng(0)
    a, a_scale, x = quantised(rng, 133, 384, 1)
    b, b_scale, w = quantised(rng, 200, 384, 128)
    bias = rng.standard_normal(200, np.float32)
    out = np.zeros((133, 200), BF16)
    run(linear_gelu, a, a_scale, b, b_scale, bias, out)
    y = x @ w.T + bias
    check(out, y / 2 * (1 + np.vectorize(math.erf)(y / math.sqrt(2))))
    return out


# %% [markdown]
# ## Read the explanation
#
# `compile` needs neither a GPU nor data: a dtype with a shape stands in for each tensor. The `.T`
# makes `a_scale` column-major, as `g.ops.quantize` writes it, so that TMA can load it.


# %%
def explain(m=4096, n=4096, k=4096):
    a = e4m3[m, k], f32[k // 128, m].T
    b = e4m3[n, k], f32[n // 128, k // 128]
    return linear_gelu.compile(*a, *b, f32[n], bf16[m, n]).explanation


# %% [markdown]
# Each line gives a line of this file, a choice and its reason. Look for these:
#
# - `the estimate is`: the time that the [cost model](../docs/cost-model.md) expects, and what
#   bounds it. Call `explain(m=16)`, and the tiles shrink, as memory is then the limit.
# - `loads by`: how each tensor [travels](../docs/transfers.md). Anything but `tma` or `multicast`
#   for `a` or `b` means that its layout is costing time.
# - `stages =`: how many iterations' tiles fit in shared memory at once.
#
# A [schedule](../docs/dsl.md#schedules) overrules any of them.
#
# ## Time it
#
# A kernel takes PyTorch tensors as they are, and launches on the current stream. `race` checks
# that these functions agree, and times each in a CUDA graph. The second shows what fusing saves.
# Operands stay in L2 if they fit, so [the benchmark](../docs/performance.md) is stricter.


# %%
def contenders(device, m=128, n=128, k=128):
    import torch
    from torch.nn.functional import gelu, linear

    x = torch.randn(m, k, device=device, dtype=torch.bfloat16)
    w = torch.randn(n, k, device=device, dtype=torch.bfloat16) / math.sqrt(k)
    bias = torch.randn(n, device=device)
    bias16, out = bias.bfloat16(), x.new_empty(m, n)
    operands = *g.ops.quantize(x), *g.ops.quantize(w, block=(128, 128))

    def fused():
        linear_gelu(*operands, bias, out)
        return out

    return {
        "this kernel": fused,
        "scaled_mm, then GELU": lambda: gelu(g.ops.scaled_mm(*operands, bias=bias)),
        "PyTorch in BF16": lambda: gelu(linear(x, w, bias16)),
    }


if __name__ == "__main__":
    main()
    print(explain())
    race(contenders, m=4096, n=4096, k=4096)

# %% [markdown]
# ## Go further
#
# Any arithmetic on tiles can stand in the epilogue. [`swiglu.py`](swiglu.py) combines two
# accumulators there, and [`fp8_output.py`](fp8_output.py) quantises the result for the next layer.

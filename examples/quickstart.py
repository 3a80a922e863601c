"""Compiles a product that names no tile size, shows what the compiler chose, and checks it."""

import numpy as np
from support import BF16, check, quantised, run

import gemmc as g
from gemmc import bf16, cdiv, e4m3, f32

M, N, K = g.Size("M", dynamic=True), g.Size("N"), g.Size("K")


@g.kernel
def product(
    a: e4m3[M, K],
    a_scale: f32[M, cdiv(K, 128)],
    b: e4m3[N, K],
    b_scale: f32[cdiv(N, 128), cdiv(K, 128)],
    out: bf16[M, N],
):
    x, w = g.scaled(a, a_scale, (1, 128)), g.scaled(b, b_scale, (128, 128))
    for m, n in g.work(g.blocks(M), g.blocks(N)):
        acc = g.accumulator(m, n)
        for k in g.steps(K, g.auto):
            acc += g.dot(x[m, k], w[n, k].T)
        out[m, n] = acc


def main(run=run, m=512, n=512, k=1024):
    rng = np.random.default_rng(0)
    a, a_scale, x = quantised(rng, m, k, 1)
    b, b_scale, w = quantised(rng, n, k, 128)
    a_scale = np.asfortranarray(a_scale)
    out = np.zeros((m, n), BF16)

    print(f"out[{m}, {n}] = a[{m}, {k}] @ b[{n}, {k}].T, in E4M3 with block scales\n")
    compiled = product.compile(a, a_scale, b, b_scale, out)
    print(compiled.explanation)
    launch = compiled.plan["launches"][0]
    print(
        f"{len(compiled.ptx.splitlines())} lines of PTX; {launch['threads']} threads and "
        f"{launch['shared_memory']} bytes of shared memory to a CTA, in clusters of "
        f"{launch['cluster']}\n"
    )
    run(product, a, a_scale, b, b_scale, out)
    check(out, (x @ w.T).astype(BF16).astype(np.float64), tolerance=0)
    return out


if __name__ == "__main__":
    main()

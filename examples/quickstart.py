"""Compiles the main job, shows what the compiler chose, runs it, and checks the result."""

import numpy as np
from support import BF16, check, quantised, run

import gemmc
from gemmc.ops._dense.dense import dense


def main(run=run, m=512, n=512, k=1024):
    rng = np.random.default_rng(0)
    a, a_scale, x = quantised(rng, m, k, 1)
    b, b_scale, w = quantised(rng, n, k, 128)
    a_scale = np.asfortranarray(a_scale)
    out = np.zeros((m, n), BF16)
    options = {"BM": 128, "BN": 256, "schedule": gemmc.Schedule(cluster=(2, 1))}

    print(f"out[{m}, {n}] = a[{m}, {k}] @ b[{n}, {k}].T, in E4M3 with block scales\n")
    compiled = dense.compile(a, a_scale, b, b_scale, None, out, **options)
    print(compiled.explanation)
    launch = compiled.plan["launches"][0]
    print(
        f"{len(compiled.ptx.splitlines())} lines of PTX; {launch['threads']} threads and "
        f"{launch['shared_memory']} bytes of shared memory to a CTA, in clusters of "
        f"{launch['cluster']}\n"
    )

    def product(a, a_scale, b, b_scale, out):
        # gemmc.ops.scaled_mm(a, a_scale, b, b_scale) is this kernel, with its tiles chosen for you.
        dense(a, a_scale, b, b_scale, None, out, **options)

    run(product, a, a_scale, b, b_scale, out)
    check(out, (x @ w.T).astype(BF16).astype(np.float64), tolerance=0)
    return out


if __name__ == "__main__":
    main()

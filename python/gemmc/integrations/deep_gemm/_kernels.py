"""The dense kernels that DeepGEMM's interface needs and `gemmc.ops` lacks."""

# A kernel's annotations are shapes, which are not Python types.
# mypy: disable-error-code="valid-type, name-defined, type-arg, index, misc"

import gemmc as g

M, B, P, TOKENS = (g.Size(name, dynamic=True) for name in ("M", "B", "P", "TOKENS"))
N, K, COLUMNS = g.Size("N"), g.Size("K"), g.Size("COLUMNS")
fp8 = g.e4m3 | g.e5m2
result = g.bf16 | g.f32


@g.kernel
def bf16_any_depth(
    a: g.bf16[M, TOKENS], b: g.bf16[N, TOKENS], d: result[M, N], *, ACCUMULATE: bool
) -> None:
    """Unlike `scaled_mm`, it is not compiled anew for each depth."""
    for m, n in g.work(g.blocks(M), g.blocks(N)):
        acc = g.accumulator(m, n)
        for k in g.steps(TOKENS, g.auto):
            acc += g.dot(a[m, k], b[n, k].T)
        d[m, n] = acc + d[m, n] if ACCUMULATE else acc


@g.kernel
def skip_head_mid(
    a: fp8[M, K],
    a_scale: g.f32[M, g.cdiv(K, 128)],
    b: fp8[N, K],
    b_scale: g.f32[g.cdiv(N, 128), g.cdiv(K, 128)],
    d: result[M, COLUMNS],
    *,
    SPLITS: tuple[int, int, int],
) -> None:
    """A tile's width divides both parts of a head, so that no tile straddles a gap."""
    left, mid, right = SPLITS
    widths = [width for width in (8, 16, 32, 64, 128) if left % width == right % width == 0]
    x, w = g.scaled(a, a_scale, (1, 128)), g.scaled(b, b_scale, (128, 128))
    for m, n in g.work(g.blocks(M), g.blocks(N, g.auto(*widths))):
        acc = g.accumulator(m, n)
        for k in g.steps(K, g.auto):
            acc += g.dot(x[m, k], w[n, k].T)
        gaps = (n.start + right) // (left + right)
        d[m, g.span(n.start + gaps * mid, n.size)] = acc


@g.kernel
def partial_batch_sums(a: g.bf16[B, M, K], b: g.bf16[B, N, K], sums: g.f32[P, M, N]) -> None:
    """Each of P parts sums the products of its share of the batch."""
    for part, m, n in g.work(P, g.blocks(M), g.blocks(N)):
        share, acc = g.cdiv(B, P), g.accumulator(m, n)
        for i in g.steps(g.minimum((part + 1) * share, B), start=part * share):
            for k in g.steps(K, g.auto):
                acc += g.dot(a[i, m, k], b[i, n, k].T)
        sums[part, m, n] = acc


@g.kernel
def add_parts(sums: g.f32[P, M, N], d: result[M, N], *, ACCUMULATE: bool) -> None:
    for m, n in g.work(g.blocks(M), g.blocks(N)):
        acc = g.accumulator(m, n)
        for part in g.steps(P):
            acc += sums[part, m, n]
        d[m, n] = acc + d[m, n] if ACCUMULATE else acc

"""An expert layer for so few tokens that sorting them would cost more than it saves.

Each *pair* of a token and one of its experts is multiplied alone, so there is no routing. A pair's
hidden values fill one row of a tile of zeros, the row of its choice. The down projection can then
sum all a token's pairs into one accumulator, and still keep each in a row of its own.
"""

import gemmc as g

from .routing import TOP, E, H, Quantised, T, experts_of
from .swiglu import Activation, F, Projection


def swiglu_of_pairs(
    tokens: Quantised, ids: g.View, first: Projection, activation: Activation, hidden: Quantised
) -> None:
    x, (w1, w3), (out, out_scale) = g.scaled(*tokens, (1, 128)), first.gate_and_up(), hidden
    rows = out.shape[1]
    for token, choice, f in g.work(T, TOP, g.blocks(F, 128)):
        expert = experts_of(ids, None, token, choice)
        own = (g.iota(rows) == choice) & (expert < E)
        gate, up = g.accumulator(rows, f), g.accumulator(rows, f)
        for k in g.steps(H, g.auto):
            padded = x[g.where(own, token, -1), k]
            gate += g.dot(padded, w1[expert, f, k].T)
            up += g.dot(padded, w3[expert, f + F, k].T)
        if first.bias is not None:
            gate, up = gate + first.bias[expert, f], up + first.bias[expert, f + F]
        pair = token * TOP + choice
        out[pair, :, f], out_scale[pair, :, f // 128] = activation.apply(gate, up, own[:, None])


def down_of_pairs(
    hidden: Quantised, ids: g.View, weights: g.View, second: Projection, out: g.View, depth: int
) -> None:
    """One loop takes all a token's pairs in turn, each in steps of `depth`."""
    x, w, bias = g.scaled(*hidden, (1, 128)), second.down(), second.bias
    steps = g.cdiv(F, depth)
    for token, n in g.work(T, g.blocks(H)):
        experts = [experts_of(ids, None, token, choice) for choice in range(TOP)]
        factors = [g.where(e < E, weights[token, c], 0.0) for c, e in enumerate(experts)]
        results = g.accumulator(hidden[0].shape[1], n)
        for step in g.steps(TOP * steps):
            choice, k = step // steps, g.span(step % steps * depth, depth, stop=F)
            expert = experts_of(ids, None, token, choice)
            results += g.dot(x[token * TOP + choice, :, k], w[expert, n, k].T)
        total = g.full(n, 0.0)
        for choice, (expert, factor) in enumerate(zip(experts, factors, strict=True)):
            result = results[choice] if bias is None else results[choice] + bias[expert, n]
            total = g.fma(result.to(g.bf16), factor, total)
        out[token, n] = total

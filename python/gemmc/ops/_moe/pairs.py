"""An expert layer for so few tokens that sorting them would cost more than it saves.

Each *pair* of a token and one of its experts is multiplied alone, so there is no routing. A pair's
hidden values fill one row of a tile of zeros, the row of its choice. The down projection can then
sum all a token's pairs into one accumulator, and still keep each in a row of its own.
"""

import gemmc as g

from .routing import TOP, E, H, Quantised, T, as_operand, experts_of, store_rows
from .swiglu import Activation, F, Projection, result_dtype


def swiglu_of_pairs(
    tokens: Quantised, ids: g.View, first: Projection, activation: Activation, hidden: Quantised
) -> None:
    x, rows = as_operand(tokens), hidden[0].shape[1]
    for token, choice, f in g.work(T, TOP, g.blocks(F, 128)):
        expert = experts_of(ids, None, token, choice)
        own = (g.iota(rows) == choice) & (expert < E)
        y = first.activate(activation, x, g.where(own, token, -1), rows, expert, f)
        index = token * TOP + choice, slice(None)
        y = g.where(own[:, None], y, 0.0)
        store_rows(hidden, index, f, y, activation.power_of_two, activation.order)


def down_of_pairs(
    hidden: Quantised, ids: g.View, weights: g.View, second: Projection, out: g.View, depth: int
) -> None:
    """One loop takes all a token's pairs in turn, each in steps of `depth`."""
    x, w = as_operand(hidden), second.down()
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
            result = second.finish(results[choice], expert, n)
            total = g.fma(result.to(result_dtype(hidden)), factor, total)
        out[token, n] = total

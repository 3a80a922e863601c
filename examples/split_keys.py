"""Shares a sequence's keys among CTAs, so that a small batch at decode still fills the GPU.

The first stage of a kernel attends to one part of the keys in each item. `merge` is its second.
"""

import gemmc as g
from gemmc import bf16, f32

SMS = 132


def split(batch, heads):
    """The number of parts; and scratch for each one's result, and the log2 of its weights' sum."""
    parts = g.maximum(SMS // g.maximum(batch * g.cdiv(heads, 64), 1), 1)
    results = g.scratch(bf16[batch, parts, heads, 512], "results")
    return parts, results, g.scratch(f32[batch, parts, heads], "logs")


def steps_of(part, parts, count):
    """One part of `count` iterations."""
    share = g.cdiv(count, parts)
    return g.steps(g.minimum(part * share + share, count), start=part * share)


def merge(results, logs, out):
    """A softmax over the parts."""
    batch, parts, heads, width = results.shape
    for b, h in g.work(batch, g.blocks(heads)):
        top, total = g.var(g.full((h, 1), -1e30)), g.var(g.full((h, 1), 0.0))
        acc = g.accumulator(h, width)
        for part in g.steps(parts):
            log = logs[b, part, h][:, None]
            new = g.maximum(top, log)
            weight, shrink = g.exp2(log - new), g.exp2(top - new)
            total.set(total * shrink + weight)
            acc.set(acc * shrink + weight * results[b, part, h, :])
            top.set(new)
        out[b, h, :] = acc * (1 / total)

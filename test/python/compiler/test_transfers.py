"""Each legal transfer of each operand of the dense and indexer kernels is exact, and no other is
accepted. One run forces a transfer on every operand, and the runs rotate through them all.
"""

import dataclasses
import re
from typing import NamedTuple

import numpy as np
import pytest
from dense_kernel import dense
from dsl_support import BF16, K, M, N, Problem, assert_exact, unwritten
from indexer_support import Contiguous, Paged

import gemmc as g
from gemmc import compiler
from gemmc.lang._schedule import _PER_ARGUMENT
from gemmc.ops._indexer import indexer

SHARED = ("tma", "multicast", "dsm", "cp_async", "staged", "direct")
UNSHARED = ("tma", "cp_async", "staged", "direct")
GATHERED = ("cp_async", "staged", "direct")
DIRECT = ("direct",)


class Call(NamedTuple):
    kernel: g.Kernel
    arguments: tuple
    options: dict
    schedule: g.Schedule
    out: np.ndarray
    expected: np.ndarray

    def forcing(self, transfers):
        schedule = dataclasses.replace(self.schedule, transfers=transfers)
        return {**self.options, "schedule": schedule}

    def explain(self, transfers):
        source = self.kernel.mlir(*self.arguments, **self.forcing(transfers))
        return compiler.compile_source(source, cubin=False).explain


def dense_call():
    """Each cluster has CTAs past the edge, and a tile is two scales deep so that they can share."""
    problem, out = Problem.draw(188, 328, 1024), unwritten((188, 328), BF16)
    bias = np.arange(328, dtype=np.float32)
    options, schedule = {"BM": 64, "BN": 128, "BK": 256}, g.Schedule(cluster=(2, 2), unroll=1)
    return Call(dense, (*problem, bias, out), options, schedule, out, problem.product() + bias)


def indexer_call(kernel, operands, expected):
    out, cuts = np.zeros(expected.shape, np.float32), np.int32([[0, 1], [0, 2]])
    options = {"TILING": indexer.Tiling(2, 4, 16)}
    schedule = g.Schedule(warpgroups=2, unroll=1, cluster=(2,))
    return Call(kernel, (*operands, out, cuts), options, schedule, out, expected)


def contiguous_call():
    problem, mask = Contiguous.draw(19, 300, 16, 64), np.arange(5700, dtype="f").reshape(19, 300)
    expected = np.where(np.isinf(problem.logits()), 0, problem.logits() + mask)
    return indexer_call(indexer.logits, (*problem, mask), expected)


def paged_call(page):
    p = Paged.draw([130, 0, 64, 1], 8, 16, 64, page)
    expected = p.logits(0)
    operands = p.q, p.k, p.k_scale, p.weights, p.context_lens, p.block_table, expected.shape[1]
    return indexer_call(indexer.paged_logits, operands, expected)


# The CTAs of an indexer take different keys and tokens, so they have no tile to share.
QUERIES = {"q": UNSHARED, "weights": UNSHARED, "cuts": DIRECT}
PAGES = {**QUERIES, "context_lens": GATHERED, "block_table": DIRECT}
KERNELS = {
    "dense": (
        dense_call,
        {"a": SHARED, "a_scale": SHARED, "b": SHARED, "b_scale": UNSHARED, "bias": UNSHARED},
    ),
    "contiguous": (
        contiguous_call,
        {
            **QUERIES,
            **dict.fromkeys(("k", "k_scale", "mask"), UNSHARED),
            **dict.fromkeys(("starts", "ends"), GATHERED),
        },
    ),
    "pages of 64": (lambda: paged_call(64), {**PAGES, "k": UNSHARED, "k_scale": UNSHARED}),
    "pages of 16": (lambda: paged_call(16), {**PAGES, "k": GATHERED, "k_scale": GATHERED}),
}
TURNS = [
    (name, turn)
    for name, (_, legal) in KERNELS.items()
    for turn in range(max(map(len, legal.values())))
]


@pytest.mark.parametrize(("name", "turn"), TURNS)
def test_legal_transfers_are_exact(device, name, turn):
    make, legal = KERNELS[name]
    call = make()
    transfers = {
        operand: kinds[(turn + place) % len(kinds)]
        for place, (operand, kinds) in enumerate(legal.items())
    }
    device(call.kernel, *call.arguments, **call.forcing(transfers))
    assert_exact(call.out, call.expected)
    used = set(re.findall(r"`(\w+)` loads by (\w+)", call.explain(transfers)))
    assert {(name, how) for name, how in transfers.items() if legal[name] != DIRECT} <= used
    assert used <= transfers.items()


@pytest.mark.parametrize("transfer", GATHERED)
def test_the_table_takes_a_transfer_if_the_consumer_looks_pages_up(device, transfer):
    call, transfers = paged_call(16), {"k_scale": "direct", "block_table": transfer}
    device(call.kernel, *call.arguments, **call.forcing(transfers))
    assert_exact(call.out, call.expected)
    assert f"`block_table` loads by {transfer}" in call.explain(transfers)


@pytest.mark.parametrize("name", KERNELS)
def test_other_transfers_are_refused(name):
    make, legal = KERNELS[name]
    call = make()
    arguments = zip(call.kernel._signature.names, call.arguments, strict=True)
    assert {operand for operand, value in arguments if np.ndim(value)} == {*legal, "out"}
    firsts = {operand: kinds[0] for operand, kinds in legal.items()}
    for operand, kinds in legal.items():
        for transfer in set(_PER_ARGUMENT["transfers"]) - set(kinds):
            with pytest.raises(g.CompileError, match=f"`{operand}` cannot be loaded by {transfer}"):
                call.explain({**firsts, operand: transfer})


@g.kernel
def by_rows(
    a: g.e4m3[M, K],
    a_scale: g.f32[M, K // 128],
    b: g.e4m3[N, K],
    b_scale: g.f32[g.cdiv(N, 128), K // 128],
    out: g.f32[M, N],
    *,
    BM=g.auto,
    BN=g.auto,
):
    x, w = g.scaled(a, a_scale, (1, 128)), g.scaled(b, b_scale, (128, 128))
    for m, n in g.work(g.blocks(M, BM), g.blocks(N, BN)):
        acc = g.accumulator(m, n)
        for k in g.steps(K, 128):
            acc += g.dot(x[m, k], w[n, k].T)
        out[m, n] = acc


@pytest.mark.parametrize("transfer", UNSHARED)
def test_row_major_scales_by_each_transfer(device, transfer):
    problem, out = Problem.draw(150, 72, 1024), unwritten((150, 72))
    a, a_scale, b, b_scale = problem
    schedule = g.Schedule(transfers={"a_scale": transfer})
    device(by_rows, a, a_scale.copy("C"), b, b_scale, out, BM=128, BN=64, schedule=schedule)
    assert_exact(out, problem.product())


@pytest.mark.parametrize(
    ("m", "sizes", "transfer"),
    [
        (4096, {}, "tma"),
        # Every SM would ask for the same six lines.
        (16, {}, "cp_async"),
        (128, {}, "(direct|cp_async)"),
        # One kernel serves every M.
        (4096, {"BM": 128, "BN": 256}, "direct"),
    ],
)
def test_row_major_scales_take_the_transfer_that_suits_the_call(m, sizes, transfer):
    n, k = 24576, 1536
    tensors = g.e4m3[m, k], g.f32[m, 12], g.e4m3[n, k], g.f32[192, 12], g.f32[m, n]
    assert re.search(
        f"`a_scale` loads by {transfer}", by_rows.compile(*tensors, **sizes).explanation
    )

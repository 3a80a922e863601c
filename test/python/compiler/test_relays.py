"""MMAs that are started by hand in one trip of a loop and awaited in the next."""

import numpy as np
import pytest
from dsl_support import matrices

import gemmc as g
from gemmc import bf16, f32

M, K = g.Size("M"), g.Size("K", dynamic=True)


@g.kernel
def wait_then_issue(a: bf16[M, K], b: bf16[64, K], out: f32[M, 64]):
    for m in g.work(g.blocks(M, 64)):

        def start(k, m=m):
            return g.dot_start(a[m, k], b[:, k].T)

        total = g.accumulator(m, 64)
        even = g.var(start(g.span(0, 64)))
        for pair in g.steps(g.cdiv(K, 128)):
            first = g.dot_await(even)
            odd = start(g.span(pair * 128 + 64, 64))
            total += first * 2
            second = g.dot_await(odd)
            even.set(start(g.span(pair * 128 + 128, 64)))
            total += second * 2
        out[m, :] = total + g.dot_await(even)


@pytest.mark.parametrize("depth", [64, 128, 704])
def test_slots_go_round_the_loop_with_their_mmas(device, depth):
    arrays, (x, w) = matrices((200, depth), (64, depth))
    out = np.full((200, 64), np.nan, np.float32)
    device(wait_then_issue, *arrays, out, num_sms=2)
    np.testing.assert_array_equal(out, 2 * x @ w.T)


def test_ptxas_pipelines_it():
    compiled = wait_then_issue.compile(bf16[200, 704], bf16[64, 704], f32[200, 64])
    if compiled.cubin is None:
        pytest.skip("needs ptxas")
    assert "otherwise ptxas" not in compiled.explanation

"""`precompiling`, by which the engines' plugins build a layer's kernels as it loads."""

import numpy as np
import pytest
from dsl_support import Problem, assert_exact, unwritten

import gemmc as g
from gemmc.jit._precompiling import precompiling


def test_it_launches_nothing_and_builds_what_its_calls_need(monkeypatch):
    problems = [Problem.draw(m, 40, 384) for m in (1, 9, 200)]
    with g.emulate(sms=2):
        with precompiling():
            results = [
                g.ops.scaled_mm(*each, out=unwritten((len(each.a), 40))) for each in problems
            ]
        assert all(np.isnan(result).all() for result in results)
        monkeypatch.setattr(g.compiler, "compile_for", lambda *_: pytest.fail("it compiled"))
        for problem, result in zip(problems, results, strict=True):
            assert_exact(g.ops.scaled_mm(*problem, out=result), problem.product())


def test_a_block_that_fails_leaves_the_next_one_whole(monkeypatch):
    problem = Problem.draw(3, 24, 384)
    with g.emulate(sms=2):
        with pytest.raises(KeyError), precompiling():
            g.ops.scaled_mm(*problem)
            raise KeyError
        with precompiling():
            g.ops.scaled_mm(*problem)
        monkeypatch.setattr(g.compiler, "compile_for", lambda *_: pytest.fail("it compiled"))
        assert g.ops.scaled_mm(*problem).any()

"""The fused argmin kernel, against NumPy. Small integers make many ties."""

import numpy as np
import pytest
from dsl_support import BF16, assert_exact, small_integers, unwritten

from gemmc.ops._dense.argmin import argmin


@pytest.mark.parametrize("seed", range(2))
def test_random_problems(device, seed):
    rng = np.random.default_rng(seed)
    batch, m, n = rng.integers(1, 4), rng.integers(1, 300), rng.integers(1, 600)
    dtype, k = [(BF16, 128), (np.float16, 16)][seed]
    # Every product is positive, so a column of padding would win.
    a, b = (abs(small_integers(rng, (batch, rows, k), dtype)) + dtype(1) for rows in (m, n))
    values, indices = unwritten((batch, m, 1)), unwritten((batch, m, 1), np.int32)
    device(argmin, a, b, None, values, indices)
    scores = a.astype(np.float64) @ b.astype(np.float64).swapaxes(1, 2)
    assert_exact(values, scores.min(-1, keepdims=True))
    assert_exact(indices, scores.argmin(-1, keepdims=True))

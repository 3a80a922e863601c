"""A call of several steps must not read what an earlier step has overwritten."""

import numpy as np
import pytest
from dsl_support import BF16, E4M3, on_emulator

from gemmc import deep_gemm as dg


@pytest.mark.parametrize(
    ("result", "addend"),
    [
        (lambda x: x[:64], lambda x: x[1:]),
        (lambda x: x[1:], lambda x: x[:64]),
        (lambda x: x[:64], lambda x: x[:64].T),
    ],
)
def test_c_may_overlap_d(device, result, addend):
    a = np.ones((64, 128), E4M3), np.ones((64, 1), np.float32)
    both = np.arange(65 * 64, dtype=np.float32).reshape(65, 64)
    expected = addend(both) + 128

    def product(a, a_scale, d, c):
        dg.fp8_gemm_nt((a, a_scale), (a, a_scale[:1]), d, c)

    device(product, *a, result(both), addend(both))
    np.testing.assert_array_equal(result(both), expected)


def test_a_groups_result_may_overlap_a_later_groups_operand():
    memory = np.zeros((3, 64, 64), np.float32)
    # The second group of `a` lies where the first result goes.
    a = memory.reshape(-1).view(BF16).reshape(-1, 64)[64:192]
    a[...] = 1
    d, sizes = memory[1:], [64, 64]
    b = np.ones((128, 64), BF16)
    on_emulator(dg.k_grouped_bf16_gemm_tn_contiguous, a, b, d, sizes, np.int32(sizes))
    assert (d == 64).all()

"""`scaled_mm` in MXFP8 with so many rows that it multiplies in BF16."""

import numpy as np
import pytest
from dsl_support import E4M3, E8M0, assert_exact, dequantised, powers_of_two, small_integers

from gemmc.ops import scaled_mm


@pytest.mark.parametrize("scales", [None, (0, 247), (254, 7), (127, 255)], ids=str)
def test_scales_that_bf16_cannot_take_are_still_exact(device, scales):
    rng = np.random.default_rng(0)
    a, b = (small_integers(rng, (rows, 96), E4M3) for rows in (520, 72))
    a_scale, b_scale = (powers_of_two(rng, (rows, 3), E8M0).view(np.uint8) for rows in (520, 72))
    # A block of zeros may have any finite scale.
    a[3, :32], a_scale[3, 0] = 0, 0
    if scales:
        # In BF16, the first of these values would round, and the second overflow.
        a[:, 64:], b[:, 64:] = (2**-9, 1) if scales[0] == 0 else (4, 2**-9)
        a_scale[:, 2], b_scale[:, 2] = scales
    a_scale, b_scale = a_scale.view(E8M0), b_scale.view(E8M0)
    out = np.ones((520, 72), np.float32)
    device(scaled_mm, a, a_scale, b, b_scale, block=(1, 32), accumulate=True, out=out)
    x, w = (dequantised(*each, (1, 32)) for each in ((a, a_scale), (b, b_scale)))
    assert_exact(out, x @ w.T + 1)

"""A linear layer with MXFP4 weights and FP8 activations."""

import functools

from . import _four_bit

DIMENSIONS, rows = _four_bit.DIMENSIONS, _four_bit.rows
SUITES = {"baseline": [(m, n, k) for m in (16, 128, 4096) for n, k in _four_bit.WEIGHTS]}
workload = functools.partial(_four_bit.workload, "fp8")

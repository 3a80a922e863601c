"""The dense FP8 product with a scale for each row, and fast accumulation on both sides."""

from . import _dense, _plain

DIMENSIONS, SUITES, rows = _dense.DIMENSIONS, _dense.SUITES, _plain.rows
_PRODUCT = _plain.Product(is_fp8=True, fast_accum=True)
workload = _PRODUCT.workload

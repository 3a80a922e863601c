"""The dense FP8 product with a scale for each row of both operands."""

from . import _dense, _plain

DIMENSIONS, SUITES, rows = _dense.DIMENSIONS, _dense.SUITES, _plain.rows
_PRODUCT = _plain.Product(is_fp8=True)
workload = _PRODUCT.workload

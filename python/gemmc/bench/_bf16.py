"""The dense product in BF16."""

from . import _dense, _plain

DIMENSIONS, SUITES, rows = _dense.DIMENSIONS, _dense.SUITES, _plain.rows
_PRODUCT = _plain.Product(is_fp8=False)
workload = _PRODUCT.workload

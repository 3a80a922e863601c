"""Grouped products with offsets: gemmc takes the groups unpadded, and DeepGEMM padded."""

import functools

from . import _groups

DIMENSIONS = _groups.DIMENSIONS
SUITES = _groups.suites((4, 8192), (32, 256), (32, 64))
rows = _groups.rows
workload = functools.partial(_groups.workload, "offsets")

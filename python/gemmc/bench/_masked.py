"""Grouped products with room for many rows in each group, and a count of those in use."""

import functools

from . import _groups

DIMENSIONS = _groups.DIMENSIONS
SUITES = _groups.suites((6, 1024), (32, 192), (32, 20), (6, 20))
rows = _groups.rows
workload = functools.partial(_groups.workload, "counts")

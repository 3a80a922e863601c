"""Grouped products with a group id for each row, and groups padded to 128 rows."""

import functools

from . import _groups

DIMENSIONS = _groups.DIMENSIONS
SUITES = _groups.suites((4, 8192), (32, 256), (32, 64))
rows = _groups.rows
workload = functools.partial(_groups.workload, "group_ids")

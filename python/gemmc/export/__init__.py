"""Writes kernels as files for programs with no Python. Run `python -m gemmc.export --help`."""

from ..jit._export import kernel
from ._dense import scaled_mm
from ._moe import moe

__all__ = ["kernel", "moe", "scaled_mm"]

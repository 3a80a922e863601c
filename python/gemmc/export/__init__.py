"""Writes kernels as files for programs with no Python. Run `python -m gemmc.export --help`."""

from ._export import kernel, scaled_mm

__all__ = ["kernel", "scaled_mm"]

"""Ready-made operations on PyTorch tensors, or under `gemmc.emulate()` on CPU data."""

from ._dense import precompile, scaled_mm

__all__ = ["precompile", "scaled_mm"]

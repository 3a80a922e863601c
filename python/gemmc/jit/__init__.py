"""Kernels as Python calls them: tracing, compiling, launching, tuning, timing and exporting."""

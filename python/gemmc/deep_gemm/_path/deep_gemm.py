"""Stands in for DeepGEMM wherever this folder is on the path."""

import importlib
import sys

for _suffix in ("", ".utils", ".utils.layout", ".utils.math"):
    sys.modules[f"deep_gemm{_suffix}"] = importlib.import_module(f"gemmc.deep_gemm{_suffix}")

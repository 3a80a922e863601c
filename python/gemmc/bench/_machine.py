"""Finds the GPU and the libraries that can take part, and their versions."""

from __future__ import annotations

import contextlib
import importlib.util
import platform
import subprocess
import sys
from collections.abc import Sequence

from ._work import LABELS, OURS, BenchError, describe

_MODULES = {
    **dict.fromkeys((*OURS, "mxfp4", "transposed"), "gemmc.ops"),
    "humming": "humming",
    "deepgemm": "deep_gemm",
    "cublaslt": "torch",
    "flashmla": "flash_mla",
    "triton": "triton.tools.tensor_descriptor",
    "torch": "torch",
    "unscaled": "torch",
    "bf16": "torch",
}
_VERSIONED = {"gemmc": "gemmc", "deepgemm": "deep_gemm", "triton": "triton", "humming": "humming"}
_WITHOUT_GPU = "Without one, --from-json prints and charts saved results."


def require_gpu() -> str:
    """The name of the current GPU, which must be a Hopper."""
    try:
        import torch
    except ImportError as error:
        raise BenchError(
            f"the benchmark needs a Hopper GPU and PyTorch, which cannot be imported ({error}). "
            + _WITHOUT_GPU
        ) from error
    if not torch.cuda.is_available():
        raise BenchError(f"the benchmark needs a Hopper GPU; PyTorch finds no GPU. {_WITHOUT_GPU}")
    card = str(torch.cuda.get_device_name())
    major, minor = torch.cuda.get_device_capability()
    if (major, minor) != (9, 0):
        raise BenchError(f"the benchmark needs a Hopper GPU (sm_90); {card} is sm_{major}{minor}")
    return card


def import_failure(name: str) -> str | None:
    """Why a contender cannot take part, if it cannot."""
    if name == "vllm":
        # Importing it changes settings of PyTorch, so only its own kind of work does that.
        return None if importlib.util.find_spec(name) else "vLLM is not installed"
    try:
        importlib.import_module(_MODULES[name])
    except Exception as error:  # A library built for another PyTorch can raise anything.
        return f"cannot import {_MODULES[name]} for {LABELS[name]} ({describe(error)})"
    return None


def versions(names: Sequence[str]) -> dict[str, str]:
    import torch

    found = {
        LABELS[name]: str(getattr(sys.modules[module], "__version__", "of unknown version"))
        for name, module in _VERSIONED.items()
        if name in names
    }
    found |= {"PyTorch": str(torch.__version__), "CUDA": str(torch.version.cuda)}
    query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    # The driver's version is worth recording, but not worth failing for.
    with contextlib.suppress(OSError, subprocess.SubprocessError, IndexError):
        found["driver"] = subprocess.check_output(query, text=True, timeout=10).split()[0]
    return found | {"Python": platform.python_version()}

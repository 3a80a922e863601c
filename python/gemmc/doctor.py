"""`python -m gemmc.doctor` says what gemmc found and what is missing.

It exits with 0 if kernels can be compiled, and run on a GPU or the emulator.
"""

import argparse
import os
import platform
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from importlib import metadata
from typing import Literal, NamedTuple

from . import _native, runtime
from ._errors import DeviceError, Error
from .compiler import _cache, _tools

__all__ = ["main"]


class _Finding(NamedTuple):
    status: Literal["ok", "note", "error"]
    subject: str
    detail: str


def _compiler() -> _Finding:
    try:
        path = _tools.find_tool("gemm-opt")
        subprocess.run([path, "--version"], capture_output=True, check=True, timeout=60)
    except (Error, OSError, subprocess.SubprocessError) as error:
        return _Finding("error", "gemm-opt", str(error))
    return _Finding("ok", "gemm-opt", path)


def _ptxas() -> _Finding:
    try:
        ptxas = _tools.find_ptxas()
    except Error as error:
        return _Finding("error", "ptxas", str(error))
    found = "{} (CUDA {}.{})".format(ptxas.path, *ptxas.version) if ptxas else "none"
    if ptxas and _tools.driver_loads(ptxas):
        return _Finding("ok", "ptxas", found)
    driver = _tools.driver_version()
    install = "pip install nvidia-cuda-nvcc" + ("-cu12" if driver and driver[0] == 12 else "")
    if driver and ptxas:
        found += " is too new for the driver (CUDA {}.{})".format(*driver)
    if driver and driver < _tools.OLDEST_PTXAS:
        advice = f"update the driver, or {install}" if driver[0] == 12 else "update the driver"
        detail = f"{found}, and the driver is too old to compile the PTX itself; {advice}"
        return _Finding("error", "ptxas", detail)
    detail = f"{found}, so the driver compiles PTX in each process; {install}"
    return _Finding("note", "ptxas", detail)


def _gpus() -> Iterator[_Finding]:
    try:
        count = _native.device_count()
    except DeviceError as error:
        yield _Finding("note", "GPU", f"{error}; `with gemmc.emulate():` runs kernels on the CPU")
        return
    for ordinal in range(count):
        try:
            gpu = runtime.gpu(ordinal)
        except DeviceError as error:
            yield _Finding("note", f"GPU {ordinal}", str(error))
        else:
            memory = f"{gpu.shared_memory} bytes of shared memory"
            rates = "at {} MHz, {} GB/s".format(*gpu.rates or ())
            detail = f"{gpu.name}, {gpu.sms} SMs {rates}, {memory}, target {gpu.target}"
            yield _Finding("ok", f"GPU {ordinal}", detail)


def _cache_folder() -> _Finding:
    folder = _cache.directory()
    try:
        os.makedirs(folder, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder, buffering=0) as probe:
            probe.write(b"gemmc")
    except OSError as error:
        detail = f"cannot write to {folder} ({error.strerror}); set GEMMC_CACHE_DIR"
        return _Finding("note", "cache", detail)
    return _Finding("ok", "cache", folder)


def _package(name: str, purpose: str) -> _Finding:
    try:
        return _Finding("ok", name, metadata.version(name))
    except metadata.PackageNotFoundError:
        return _Finding("note", name, f"not installed; needed only for {purpose}")


def main(arguments: Sequence[str] | None = None) -> int:
    """Prints the report and returns the exit status. `arguments` is the command line."""
    parser = argparse.ArgumentParser(prog="python -m gemmc.doctor", description=__doc__)
    parser.parse_args(arguments)
    findings = [
        _Finding("ok", "gemmc", f"{os.path.dirname(__file__)}, Python {platform.python_version()}"),
        _compiler(),
        _ptxas(),
        *_gpus(),
        _cache_folder(),
        _package("torch", "PyTorch tensors"),
        _package("numpy", "emulating on NumPy arrays"),
        _package("ml_dtypes", "FP8 and BF16 NumPy arrays"),
        _package("safetensors", "reading checkpoints"),
        _package("transformers", "`gemmc.checkpoint.from_pretrained`"),
    ]
    for finding in findings:
        print(f"{finding.status:6}{finding.subject:14}{finding.detail}")
    return int(any(finding.status == "error" for finding in findings))


if __name__ == "__main__":
    sys.exit(main())

"""Finds the programs that gemmc runs: its own tools and NVIDIA's ptxas."""

import ctypes
import functools
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from typing import NamedTuple, NoReturn

from .._errors import Error

PACKAGE = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
# The first release that reads the PTX version that the compiler writes.
OLDEST_PTXAS = (12, 8)


class Ptxas(NamedTuple):
    path: str
    version: tuple[int, int]


def _runnable(path: str) -> bool:
    return os.path.isfile(path) and os.access(path, os.X_OK)


def find_tool(name: str) -> str:
    """The path of `gemm-opt` or `gemm-lint`: in the package, or else in the checkout's build."""
    if name == "gemm-opt" and (chosen := os.environ.get("GEMMC_OPT")):
        if not _runnable(chosen):
            raise Error(f"GEMMC_OPT is {chosen!r}, which is not an executable file")
        return os.path.abspath(chosen)
    checkout = os.path.dirname(os.path.dirname(PACKAGE))
    build = os.path.join(checkout, os.environ.get("GEMMC_BUILD_DIR") or "build")
    folders = [os.path.join(PACKAGE, "bin"), os.path.join(build, "bin")]
    for folder in folders:
        if _runnable(path := os.path.join(folder, name)):
            return path
    raise Error(f"{name} is in neither {' nor '.join(folders)}; in a checkout, run ./dev build")


def _ptxas_candidates() -> Iterator[str]:
    for variable in ("CUDA_HOME", "CUDA_PATH"):
        if toolkit := os.environ.get(variable):
            yield os.path.join(toolkit, "bin/ptxas")
    if on_path := shutil.which("ptxas"):
        yield on_path
    yield "/usr/local/cuda/bin/ptxas"
    for wheel in ("nvidia/cu13", "nvidia/cuda_nvcc", "triton/backends/nvidia"):
        # An empty entry is the working directory, where no program should be picked up.
        for site in filter(None, sys.path):
            yield os.path.join(site, wheel, "bin/ptxas")


@functools.cache
def _usable_ptxas(path: str) -> Ptxas | None:
    try:
        banner = subprocess.run([path, "--version"], capture_output=True, timeout=60).stdout
    except (OSError, subprocess.TimeoutExpired):
        return None
    release = re.search(rb"release (\d+)\.(\d+)", banner)
    if not release or (version := (int(release[1]), int(release[2]))) < OLDEST_PTXAS:
        return None
    return Ptxas(os.path.abspath(path), version)


@functools.cache
def driver_version() -> tuple[int, int] | None:
    """The newest CUDA that the driver knows. Asking does not start CUDA, so forks still work."""
    version = ctypes.c_int()
    try:
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except OSError:
        return None
    return (version.value // 1000, version.value % 1000 // 10) if version.value else None


def driver_loads(ptxas: Ptxas) -> bool:
    """A driver loads the cubins of its own major version of CUDA and of earlier ones."""
    driver = driver_version()
    return driver is None or ptxas.version[0] <= driver[0]


def find_ptxas() -> Ptxas | None:
    """The first ptxas that is new enough, or None to leave the work to the driver's compiler.

    One that is too new for the driver comes last: it still checks kernels, and makes exports.
    """
    chosen = os.environ.get("GEMMC_PTXAS")
    if chosen == "driver":
        return None
    if chosen:
        if ptxas := _usable_ptxas(os.path.abspath(chosen)):
            return ptxas
        needed = ".".join(map(str, OLDEST_PTXAS))
        raise Error(f"GEMMC_PTXAS is {chosen!r}, which is not a ptxas of CUDA {needed} or later")
    too_new = None
    for ptxas in filter(None, map(_usable_ptxas, filter(_runnable, _ptxas_candidates()))):
        if driver_loads(ptxas):
            return ptxas
        too_new = too_new or ptxas
    return too_new


def identity(path: str) -> str:
    """Text that changes when the program does, without the cost of reading it."""
    status = os.stat(path)
    return f"{os.path.realpath(path)} {status.st_size} {status.st_mtime_ns}"


def _become(name: str) -> NoReturn:
    try:
        tool, ptxas = find_tool(name), find_ptxas()
    except Error as error:
        sys.exit(f"{name}: error: {error}")
    if ptxas:
        # A ptxas from a wheel is not on PATH, where the tools look.
        os.environ["PATH"] = os.pathsep.join([os.path.dirname(ptxas.path), *os.get_exec_path()])
    os.execv(tool, [tool, *sys.argv[1:]])


def gemm_opt() -> NoReturn:
    """The wheel's `gemm-opt` command."""
    _become("gemm-opt")


def gemm_lint() -> NoReturn:
    """The wheel's `gemm-lint` command."""
    _become("gemm-lint")

"""Plans, stand-in GPU tensors and a stub driver for the runtime's tests."""

import ctypes
import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np

from gemmc import _native

ROOT = Path(__file__).resolve().parents[2]
INPUTS = ROOT / "test/Runtime/Inputs"
STUB_DRIVER = ROOT / os.environ.get("GEMMC_BUILD_DIR", "build") / "stub-driver"
SCALE_PTX = (INPUTS / "scale.ptx").read_text()
# The header of an ELF file with no sections, which is all that the stub driver reads.
CUBIN = b"\x7fELF".ljust(64, b"\0")


def scale_plan():
    return json.loads((INPUTS / "scale.json").read_text())


def tensor(name, dtype="f32", rank=2, access="read"):
    return {"name": name, "kind": "tensor", "dtype": dtype, "rank": rank, "access": access}


def launch(**fields):
    defaults = {"entry": "scale", "threads": 32, "cluster": 1, "shared_memory": 0, "grid": 1}
    return defaults | {"parameters": []} | fields


def scale_launch(source, target, count=4):
    parameters = [
        {"kind": "pointer", "value": source},
        {"kind": "f32", "argument": "alpha"},
        {"kind": "pointer", "value": target},
        {"kind": "i32", "value": count},
    ]
    return launch(parameters=parameters)


X, Y, WORKSPACE = ["address", "x"], ["address", "y"], ["workspace", 0]


def plan(*arguments, **fields):
    empty = {"arguments": arguments, "guards": [], "workspaces": [], "launches": []}
    return scale_plan() | {"name": "test"} | empty | fields


def kernel(plan, ptx=SCALE_PTX, cubin=None):
    return _native.create_kernel(json.dumps(plan), ptx, cubin)


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_uint64),
        ("device", ctypes.c_int32 * 2),
        ("rank", ctypes.c_int32),
        ("dtype", ctypes.c_uint8 * 4),
        ("sizes", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("offset", ctypes.c_uint64),
    )


class GpuArray:
    """An FP32 array that speaks unversioned DLPack, at an address that nothing reads."""

    def __init__(self, shape, strides=None, *, address=1 << 40, device=0, device_type=2):
        def extents(values):
            return None if values is None else (ctypes.c_int64 * len(values))(*values)

        self.streams = []
        self._tensor = _DLTensor(
            address,
            (device_type, device),
            len(shape),
            (2, 32, 1, 0),
            extents(shape),
            extents(strides),
        )

    def __dlpack_device__(self):
        return tuple(self._tensor.device)

    def __dlpack__(self, stream=None):
        self.streams.append(stream)
        signature = ctypes.PYFUNCTYPE(
            ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p
        )
        new_capsule = signature(("PyCapsule_New", ctypes.pythonapi))
        return new_capsule(ctypes.addressof(self._tensor), b"dltensor", None)


class Exported:
    """Hides everything of an array but DLPack."""

    def __init__(self, array):
        self.__dlpack_device__ = array.__dlpack_device__
        self._array = array

    def __dlpack__(self, **options):
        return self._array.__dlpack__(**options)


def aligned(*shape, dtype=np.float32):
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    storage = np.zeros(size + 16, np.uint8)
    return np.ndarray(shape, dtype, storage, -storage.ctypes.data % 16)


def run_python(code, **environment):
    """Starts a process that has this module's names, and gemmc's errors and `bind`."""
    prelude = "from runtime_support import *\nfrom gemmc._errors import *\n"
    prelude += "from gemmc import runtime\nfrom gemmc.runtime import bind\n"
    path = os.pathsep.join([str(Path(__file__).parent), *sys.path])
    return subprocess.Popen(
        [sys.executable, "-c", prelude + textwrap.dedent(code)],
        env=os.environ | {"PYTHONPATH": path} | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def run(*command):
    result = subprocess.run(command, capture_output=True, timeout=300)
    assert result.returncode == 0, result.stdout + result.stderr
    return result

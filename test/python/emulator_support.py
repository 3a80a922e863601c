"""Hand-written launch plans and PTX for the emulator's tests."""

import json
import os
import re
import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from gemmc import _native, compiler, runtime
from gemmc.runtime._emulate import emulate

ROOT = Path(__file__).resolve().parents[2]
BF16 = ml_dtypes.bfloat16
E4M3 = ml_dtypes.float8_e4m3fn
E5M2 = ml_dtypes.float8_e5m2

# %t is the thread, %c the CTA and %s the start of shared memory. %first holds in thread 0, %warp0
# in the first warp and %cta0 in the first CTA. Each operand's address is in a register of its name.
TEMPLATE = """.version 8.7
.target sm_90a
.address_size 64
.extern .shared .align 1024 .b8 smem[];
.visible .entry test({parameters}) {directives}
{{
.reg .pred %p<8>, %first, %warp0, %cta0;
.reg .b16 %h<8>;
.reg .b32 %r<16>, %f<128>, %t, %c, %s;
.reg .b64 %d<8>;
mov.u32 %t, %tid.x; mov.u32 %c, %ctaid.x; mov.u32 %s, smem;
setp.eq.u32 %first, %t, 0; setp.lt.u32 %warp0, %t, 32; setp.eq.u32 %cta0, %c, 0;
{addresses}
{body}
ret;
}}
.file 1 "kernel.py"
"""


def aligned(values):
    """A copy at an address that a tensor map accepts.

    A report names the operand nearest to a stray access, so margins keep other arrays away.
    """
    margin = 4096
    storage = np.zeros(values.nbytes + 128 + 2 * margin, np.uint8)
    copy = np.ndarray(values.shape, values.dtype, storage, margin + -storage.ctypes.data % 128)
    copy[...] = values
    return copy


@dataclass
class Map:
    """A tensor map over an operand; `box` is in NumPy's order of dimensions."""

    operand: str
    box: tuple[int, ...]
    swizzle: int = 0

    def recipe(self, array):
        return {
            "kind": "tensor_map",
            "address": ["address", self.operand],
            "element_bytes": array.itemsize,
            "sizes": array.shape[::-1],
            "strides": array.strides[-2::-1],
            "box": self.box[::-1],
            "swizzle": self.swizzle,
            "l2_promotion": 0,
        }


def launch(ptx, tensors, parameters, *, constant=(), seed=0, sms=132, **fields):
    """Runs one entry, which may write `out`. A parameter is a Map, an operand's name or an i32."""

    def describe(parameter):
        if isinstance(parameter, Map):
            return parameter.recipe(tensors[parameter.operand])
        if isinstance(parameter, str):
            return {"kind": "pointer", "value": ["address", parameter]}
        return {"kind": "i32", "value": parameter}

    call = runtime.bind(*tensors.values())
    arguments = [
        {
            "name": name,
            "kind": "tensor",
            "dtype": argument.dtype,
            "rank": len(argument.shape),
            "access": "readwrite" if name == "out" else "read",
            "constant": name in constant,
        }
        for name, argument in zip(tensors, call.arguments, strict=True)
    ]
    defaults = {"entry": "test", "threads": 32, "cluster": 1, "grid": 1, "shared_memory": 16384}
    plan = {
        "format": "gemmc-plan",
        "version": 1,
        "name": "test",
        "architecture": "sm_90a",
        "arguments": arguments,
        "guards": [],
        "workspaces": [],
        "launches": [defaults | fields | {"parameters": [describe(p) for p in parameters]}],
    }
    with emulate(sms=sms, seed=seed):
        _native.create_kernel(json.dumps(plan), ptx, None).launch(call)


def make_ptx(body, tensors=(), maps=(), directives=""):
    parameters = [f".param .align 64 .b8 {name}[128]" for name in maps]
    parameters += [f".param .u64 {name}" for name in tensors]
    addresses = [f"mov.b64 %{name}, {name}; cvta.param.u64 %{name}, %{name};" for name in maps]
    addresses += [f"ld.param.u64 %{name}, [{name}];" for name in tensors]
    registers = [f".reg .b64 %{name};" for name in (*maps, *tensors)]
    return TEMPLATE.format(
        parameters=", ".join(parameters),
        directives=directives,
        addresses=" ".join(registers + addresses),
        body=body,
    )


def run(body, tensors=None, maps=None, *, directives="", **options):
    """Runs `body` inside TEMPLATE."""
    tensors, maps = tensors or {"out": np.zeros(1, np.int32)}, maps or {}
    ptx = make_ptx(body, tensors, maps, directives)
    launch(ptx, tensors, [*maps.values(), *tensors], **options)


def wait(barrier, parity=0):
    test = f"mbarrier.try_wait.parity.shared::cta.b64 p, [{barrier}], {parity};"
    return f"{{ .reg .pred p; again: {test} @!p bra again; }}"


def compile_cuda(name):
    """The PTX of a kernel in test/Emulator/Inputs."""
    nvcc = shutil.which("nvcc") or pytest.skip("needs nvcc")
    options = ["-std=c++17", "-O3", "-arch=sm_90a", "-lineinfo", "-ptx"]
    with tempfile.TemporaryDirectory() as folder:
        ptx = Path(folder, "kernel.ptx")
        # nvcc crashes under a preloaded sanitizer.
        environment = os.environ | {"LD_PRELOAD": ""}
        source = ROOT / "test/Emulator/Inputs" / name
        subprocess.run([nvcc, *options, source, "-o", ptx], check=True, env=environment)
        return ptx.read_text()


def scaled_problem(m, n, k):
    """The operands of a block-scaled GEMM whose sums are exact in any order, and its result."""
    random = np.random.default_rng([m, n, k])
    a, b = (random.integers(-2, 3, (rows, k)).astype(np.float32) for rows in (m, n))
    a_scale = aligned(np.zeros((k // 128, -(-m // 4) * 4), np.float32)).T[:m]
    a_scale[...] = 2.0 ** random.integers(-2, 3, a_scale.shape)
    b_scale = (2.0 ** random.integers(-2, 3, (-(-n // 128), k // 128))).astype(np.float32)
    exact = (a * a_scale.repeat(128, 1)) @ (b * b_scale.repeat(128, 0)[:n].repeat(128, 1)).T
    tensors = {
        "a": aligned(a.astype(E4M3)),
        "a_scale": a_scale,
        "b": aligned(b.astype(E4M3)),
        "b_scale": aligned(b_scale),
        "out": aligned(np.full((m, n), np.nan, BF16)),
    }
    return tensors, exact.astype(BF16)


def launch_prefill(ptx, tensors, *, sms, seed):
    """Runs prefill.cu as its own host code would."""
    (m, k), n = tensors["a"].shape, len(tensors["b"])
    maps = [Map("a", (128, 128), 128), Map("b", (128, 128), 128), Map("a_scale", (1, 128))]
    launch(
        ptx,
        tensors | {"a_scale": tensors["a_scale"].T},
        [*maps, Map("out", (16, 64), 128), "b_scale", m, n, k // 128, 2],
        entry=re.search(r"\.entry (\w+)", ptx)[1],
        grid=sms,
        cluster=2,
        threads=384,
        shared_memory=231488,
        dependent_launch=True,
        sms=sms,
        seed=seed,
    )


def compile_dense(n, k):
    """The bundle of examples/dense.mlir, for another N and K."""
    source = (ROOT / "examples/dense.mlir").read_text()
    sizes = {"7168": n, "2048": k, "56x16xf32": f"{-(-n // 128)}x{k // 128}xf32"}
    sizes["?x16xf32"] = f"?x{k // 128}xf32"
    source = re.sub("|".join(map(re.escape, sizes)), lambda size: str(sizes[size[0]]), source)
    return compiler.compile_source(source, cubin=False)


def launch_plan(plan, ptx, tensors, *, sms, seed):
    with emulate(sms=sms, seed=seed):
        _native.create_kernel(plan, ptx, None).launch(runtime.bind(*tensors.values()))

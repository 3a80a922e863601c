"""A compiler and Python DSL for block-scaled FP8 matrix products on Hopper GPUs."""

from ._errors import ArgumentError, CompileError, DeviceError, EmulationError, Error
from .integrations.torch import custom_op
from .jit._kernel import Compiled, Kernel, kernel
from .jit._target import Target
from .jit._timeline import timeline
from .lang._arithmetic import where
from .lang._atomics import atomic_add, atomic_max, atomic_min
from .lang._blocks import Block, blocks, span
from .lang._control import holds, require, steps, when, work
from .lang._dot import dot, dot_await, dot_start
from .lang._dtypes import (
    DType,
    any_dtype,
    bf16,
    constant,
    e2m1,
    e4m3,
    e5m2,
    e8m0,
    f16,
    f32,
    i4,
    i8,
    i32,
    i64,
    u4,
    u8,
    unaligned,
)
from .lang._functions import (
    abs,
    ceil,
    clamp,
    copysign,
    cos,
    erf,
    exp,
    exp2,
    floor,
    fma,
    gelu,
    log,
    log2,
    maximum,
    minimum,
    relu,
    round,
    rsqrt,
    sigmoid,
    silu,
    sin,
    sqrt,
    tanh,
)
from .lang._interleave import interleave
from .lang._open import auto, expect
from .lang._packed import packed
from .lang._scaled import scaled
from .lang._scans import histogram
from .lang._schedule import Schedule
from .lang._scratch import scratch
from .lang._shapes import concat, full, iota
from .lang._sizes import Size, cdiv
from .lang._tile import Tile
from .lang._variables import Variable, accumulator, var
from .lang._views import View
from .runtime import has_gpu
from .runtime._emulate import emulate

# The library's kernels are written against the names above.
from . import ops  # isort: skip
from .ops._weight import Weight  # isort: skip
from .tune import autotune  # isort: skip

__version__ = "0.1.0"

__all__ = [
    "ArgumentError",
    "Block",
    "CompileError",
    "Compiled",
    "DType",
    "DeviceError",
    "EmulationError",
    "Error",
    "Kernel",
    "Schedule",
    "Size",
    "Target",
    "Tile",
    "Variable",
    "View",
    "Weight",
    "abs",
    "accumulator",
    "any_dtype",
    "atomic_add",
    "atomic_max",
    "atomic_min",
    "auto",
    "autotune",
    "bf16",
    "blocks",
    "cdiv",
    "ceil",
    "clamp",
    "concat",
    "constant",
    "copysign",
    "cos",
    "custom_op",
    "dot",
    "dot_await",
    "dot_start",
    "e2m1",
    "e4m3",
    "e5m2",
    "e8m0",
    "emulate",
    "erf",
    "exp",
    "exp2",
    "expect",
    "f16",
    "f32",
    "floor",
    "fma",
    "full",
    "gelu",
    "has_gpu",
    "histogram",
    "holds",
    "i4",
    "i8",
    "i32",
    "i64",
    "interleave",
    "iota",
    "kernel",
    "log",
    "log2",
    "maximum",
    "minimum",
    "ops",
    "packed",
    "relu",
    "require",
    "round",
    "rsqrt",
    "scaled",
    "scratch",
    "sigmoid",
    "silu",
    "sin",
    "span",
    "sqrt",
    "steps",
    "tanh",
    "timeline",
    "u4",
    "u8",
    "unaligned",
    "var",
    "when",
    "where",
    "work",
]

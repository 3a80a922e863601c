"""The dense block-scaled product."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Hashable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from .. import _compiler, _emulate, _runtime
from .._errors import ArgumentError, CompileError
from .._runtime import Argument, Call, Device, bind, empty
from ..kernels.dense import dense
from ..lang import _target
from ..lang._dtypes import BY_NAME, Annotation, DType, bf16, e4m3, f32
from ..lang._kernel import remember
from ..lang._layouts import MAX_ALIGNMENT, Layout
from ..lang._schedule import count_in
from ..lang._signature import Form, stand_in
from ..lang._sizes import cdiv
from . import _selection
from ._selection import Choice

# Up to this M there are too few scales of `a` for their layout to matter, so one kernel takes all.
_FEW_ROWS = 64
_BLOCK = 128
_OUT_DTYPES = ("bf16", "f16", "f32")

_targets = _target.active.get
_calls: dict[Hashable, _runtime.Kernel] = {}
_refusals: dict[Hashable, CompileError] = {}


def scaled_mm(
    a: Any,
    a_scale: Any,
    b: Any,
    b_scale: Any,
    *,
    bias: Any = None,
    out: Any = None,
    out_dtype: Any = bf16,
    constant_weights: bool = False,
    num_sms: int | None = None,
    batch_invariant: bool = False,
) -> Any:
    """`a @ b.T + bias` for FP8 `a[M, K]` and `b[N, K]`, each with block scales.

    Args:
        a_scale: `[M, ceil(K / 128)]`, in any layout.
        b_scale: `[ceil(N / 128), ceil(K / 128)]`, in any layout.
        bias: `[N]`.
        out: `[M, N]`. It is allocated, with `out_dtype`, if left out.
        constant_weights: Promises that no unfinished kernel writes `b`, `b_scale` or `bias`, which
            may then be loaded before the previous kernel ends.
        num_sms: The most SMs to use.
        batch_invariant: Makes the bits of each row independent of M.
    """
    if out is None:
        try:
            out = empty(a, (a.shape[0], b.shape[0]), _out_dtype_name(out_dtype))
        except (AttributeError, IndexError, TypeError):
            _explain_bad_input(bind(a, a_scale, b, b_scale, bias, None), out_dtype)
            raise
    call = bind(a, a_scale, b, b_scale, bias, out)
    key = (call.key, out_dtype, constant_weights, num_sms, batch_invariant, _targets())
    try:
        kernel = _calls[key]
    except (KeyError, TypeError):
        kernel = None
    if kernel is None:
        kernel = _prepare(call, out_dtype, constant_weights, num_sms, batch_invariant)
        if kernel is None:
            return out
        remember(_calls, key, kernel)
    kernel.launch(call, num_sms)
    return out


def _dtype_among(dtype: Any, names: Sequence[str], argument: str) -> DType:
    name = _runtime.dtype_name(dtype, argument)
    if name not in names:
        raise ArgumentError(f"`{argument}` must be {' or '.join(names)}, not {name}")
    return BY_NAME[name]


@functools.lru_cache(maxsize=64)
def _out_dtype_name(dtype: Any) -> str:
    return _dtype_among(dtype, _OUT_DTYPES, "out_dtype").name


def _explain_bad_input(call: Call, out_dtype: Any) -> None:
    _dtype_among(out_dtype, _OUT_DTYPES, "out_dtype")
    dense._signature.specialise(call.arguments, {})


class _Problem:
    """One weight shape on one device, with the options that bear on the choice of kernel."""

    def __init__(
        self,
        arguments: Sequence[Argument],
        device: Device,
        constant_weights: Any,
        num_sms: Any,
        batch_invariant: Any,
    ) -> None:
        for name, switch in (
            ("constant_weights", constant_weights),
            ("batch_invariant", batch_invariant),
        ):
            if not isinstance(switch, int) or switch not in (0, 1):
                raise ArgumentError(f"`{name}` must be True or False, not {switch!r}")
        self.n, self.k = arguments[2].shape
        self.device = _target.restricted(device)
        self.is_capped = self.device.shared_memory < device.shared_memory
        sms = self.device.sms
        if num_sms is not None:
            sms = min(sms, count_in("num_sms", num_sms, 1, sys.maxsize))
        self.options: dict[str, Any] = {
            "sms": sms,
            "shared_memory": self.device.shared_memory,
            "constant_weights": bool(constant_weights),
            "batch_invariant": bool(batch_invariant),
            "out_bytes": BY_NAME[arguments[5].dtype].itemsize,
        }

    def rank(self, m: int) -> Iterable[Choice]:
        return _selection.rank(m, self.n, self.k, **self.options)

    def build(self, forms: Sequence[Form], choices: Iterable[Choice]) -> _runtime.Kernel:
        """The kernel of the first choice that fits."""
        refusal = CompileError("`scaled_mm` has no tiles for this call")
        for choice in choices:
            key = (tuple(forms), choice, self.options["constant_weights"], self.device)
            if known := _refusals.get(key):
                refusal = known
                continue
            constants = {"BM": choice.bm, "BN": choice.bn, "BK": choice.bk}
            constants["CONSTANT_WEIGHTS"] = self.options["constant_weights"]
            try:
                return dense._load(forms, constants, choice.schedule, self.device)
            except CompileError as error:
                cause = str(error).partition("error: ")[2].partition("\n")[0]
                if not error._spills and "shared memory" not in cause:
                    raise
                refusal = remember(_refusals, key, error)
                if error._spills or not self.is_capped:
                    tiles = f"{choice.bm} x {choice.bn} x {choice.bk}"
                    _compiler._warn(f"scaled_mm passes over tiles of {tiles}: {cause}")
        raise CompileError(str(refusal))


def _forms(arguments: Sequence[Argument]) -> list[Form]:
    """What to compile for. The layouts of `a_scale`, which vary with M, are kept few."""
    forms = dense._signature.specialise(arguments, {})
    scales = forms[1]
    assert isinstance(scales, Layout)
    if arguments[0].shape[0] <= _FEW_ROWS:
        forms[1] = scales.with_any_strides().aligned_at_most(1)
    elif scales.alignment < MAX_ALIGNMENT:
        forms[1] = scales.aligned_at_most(4)
    return forms


def _prepare(
    call: Call, out_dtype: Any, constant_weights: Any, num_sms: Any, batch_invariant: Any
) -> _runtime.Kernel | None:
    """The kernel for a call not seen before, or None if the result is empty."""
    arguments = call.arguments
    forms = _forms(arguments)
    device = _runtime.device_of(call, dense._signature.names)
    out = arguments[5]
    asked = _dtype_among(out_dtype, _OUT_DTYPES, "out_dtype").name
    if out_dtype is not bf16 and asked != out.dtype:
        raise ArgumentError(f"`out` has dtype {out.dtype}, but `out_dtype` is {asked}")
    problem = _Problem(arguments, device, constant_weights, num_sms, batch_invariant)
    return None if 0 in out.shape else problem.build(forms, problem.rank(out.shape[0]))


def _default_device(index: int | None) -> tuple[Device, bool]:
    """The device to build for, and whether it is a GPU that kernels can be loaded onto."""
    if index is not None:
        return _runtime.gpu(count_in("device", index, 0, 2**31 - 1)), True
    if _emulate.current.get() is not None:
        return _runtime.EMULATOR, False
    torch = sys.modules.get("torch")
    if torch is not None and torch.cuda.is_initialized():
        return _runtime.gpu(torch.cuda.current_device()), True
    return (_runtime.gpu(), True) if _runtime.has_gpu() else (_target.OFFLINE, False)


def precompile(
    n: int,
    k: int,
    *,
    dtype: Any = e4m3,
    scale_dtype: Any = f32,
    bias_dtype: Any = None,
    out_dtype: Any = bf16,
    constant_weights: bool = False,
    num_sms: int | None = None,
    batch_invariant: bool = False,
    device: int | None = None,
) -> None:
    """Builds, in parallel, every kernel that `scaled_mm` can need for weights of `[n, k]`.

    That covers every M, with `a_scale` row-major or column-major, and the other tensors contiguous.
    `device` is a GPU's index, by default the current one. With no GPU it fills the disk cache.
    """
    n, k = count_in("n", n, 1, 2**31 - 1), count_in("k", k, 0, 2**31 - 1)
    operand = _dtype_among(dtype, ("e4m3", "e5m2"), "dtype")
    scale = _dtype_among(scale_dtype, ("f32", "bf16", "e8m0"), "scale_dtype")
    result = _dtype_among(out_dtype, _OUT_DTYPES, "out_dtype")
    bias = bind(None).arguments[0]
    if bias_dtype is not None:
        bias = stand_in(_dtype_among(bias_dtype, _OUT_DTYPES, "bias_dtype")[n], "bias")
    depth = cdiv(k, _BLOCK)

    def arguments(m: int, a_scale: Annotation) -> list[Argument]:
        tensors = (
            operand[m, k],
            a_scale,
            operand[n, k],
            scale[cdiv(n, _BLOCK), depth],
            result[m, n],
        )
        described = [stand_in(tensor, "") for tensor in tensors]
        return [*described[:4], bias, described[4]]

    few = arguments(_FEW_ROWS, scale[_FEW_ROWS, depth])
    # A column-major layout is as aligned as M is.
    many = [arguments(m, scale[depth, m].T) for m in (128, 129, 130, 132)]
    many.append(arguments(128, scale[128, depth]))
    target, is_gpu = _default_device(device)
    problem = _Problem(few, target, constant_weights, num_sms, batch_invariant)

    def rankings(ms: Iterable[int]) -> dict[Choice, int]:
        return {next(iter(problem.rank(m))): m for m in ms}

    # An M that ranks a choice first also says what to fall back on.
    small, large = rankings(range(1, _FEW_ROWS + 1)), rankings(_larger_batches())
    jobs = [(tuple(_forms(few)), problem.rank(m)) for m in small.values()]
    for forms in dict.fromkeys(tuple(_forms(layout)) for layout in many):
        jobs += [(forms, problem.rank(m)) for m in large.values()]
        jobs += [
            (forms, [choice, *problem.rank(_FEW_ROWS + 1)])
            for choice in _selection.cover(n, k, **problem.options)
            if choice not in small and choice not in large
        ]
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        kernels = list(pool.map(lambda job: problem.build(*job), jobs))
    for kernel in kernels if is_gpu else ():
        kernel.load(target.ordinal)


def _larger_batches() -> list[int]:
    return [*range(_FEW_ROWS + 1, 512, 16), 512, 513, 1024, 2048, 4096, 16384]

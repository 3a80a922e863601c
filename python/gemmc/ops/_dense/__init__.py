"""The dense block-scaled product."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Hashable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from ... import runtime
from ..._errors import ArgumentError
from ...jit import _target
from ...jit._kernel import Kernel, remember
from ...lang._dtypes import Annotation, bf16, e4m3, f32
from ...lang._layouts import MAX_ALIGNMENT, Layout
from ...lang._schedule import count_in
from ...lang._signature import Form, stand_in
from ...lang._sizes import cdiv
from ...runtime import Argument, Call, Device, _emulate, bind, empty
from .._fitting import Tiling, first_that_fits, restricted, usable_sms
from .._options import FP8, REAL, SCALE, dtype_among, quantized_pair, switch
from .._quantize import empty_quantized
from . import _matmul, _selection
from ._matmul import BLOCK, NO_OFFSET, Recipe
from ._selection import Choice
from .dense import dense
from .matmul import matmul

# Up to this M there are too few scales of `a` for their layout to matter, so one kernel takes all.
_FEW_ROWS = 64
_OUT_DTYPES = (*REAL, *FP8)
_NO_ARGUMENT = bind(None).arguments[0]
_PLAIN = Recipe()

_targets = _target.active.get
_calls: dict[Hashable, runtime.Kernel] = {}


def scaled_mm(
    a: Any,
    a_scale: Any,
    b: Any,
    b_scale: Any,
    *,
    block: Sequence[int | None] = BLOCK,
    scale_offset: Sequence[int] = NO_OFFSET,
    bias: Any = None,
    activation: str | None = None,
    accumulate: bool = False,
    out: Any = None,
    out_dtype: Any = bf16,
    constant_weights: bool = False,
    num_sms: int | None = None,
    batch_invariant: bool = False,
) -> Any:
    """`activation(a @ b.T + bias)` for `a[M, K]` and `b[N, K]`, each with block scales.

    For a batch, give every tensor but `bias` one more dimension in front.

    Args:
        a_scale: `[M, ceil(K / k)]`, in any layout. Operands of 16 bits may have None for scales.
        b_scale: `[ceil(N / n), ceil(K / k)]`, in any layout.
        block: `(n, k)`, the part of `b` that shares a scale. None is a whole dimension.
        scale_offset: Where `b[0, 0]` lies in its block, for a shard that starts inside one.
        bias: `[N]`.
        activation: "relu", "gelu", "gelu_tanh" or "silu".
        accumulate: Adds the result to `out`.
        out: `[M, N]`. It is allocated, with `out_dtype`, if left out. An FP8 result is a tuple of
            the values and their FP32 scales, `[M, ceil(N / 128)]`.
        constant_weights: Promises that no unfinished kernel writes `b`, `b_scale` or `bias`, which
            may then be loaded before the previous kernel ends.
        num_sms: The most SMs to use.
        batch_invariant: Makes the bits of each row independent of M.
    """
    if out is None:
        if accumulate is not False and switch(accumulate, "accumulate"):
            raise ArgumentError("`accumulate` needs an `out` to add to")
        try:
            shape, name = a.shape, _out_dtype_name(out_dtype)
            shape = (shape[0], b.shape[0]) if len(shape) == 2 else (*shape[:2], b.shape[1])
            if name in FP8:
                out = empty_quantized(a, shape, 1, 128, name, "f32")
            else:
                out = empty(a, shape, name)
        except (AttributeError, IndexError, TypeError, ValueError):
            out = _checked_result(a, bind(a, a_scale, b, b_scale, bias, None, None), out_dtype)
    if type(out) is tuple:
        call = bind(a, a_scale, b, b_scale, bias, *quantized_pair(out))
    else:
        call = bind(a, a_scale, b, b_scale, bias, out)
    key = (call.key, out_dtype, constant_weights, num_sms, batch_invariant, _targets())
    recipe: Any = _PLAIN
    if not (
        block is BLOCK and scale_offset is NO_OFFSET and activation is None and accumulate is False
    ):
        try:
            recipe = _known_recipe(tuple(block), tuple(scale_offset), activation, accumulate)
        except TypeError:
            recipe = Recipe.checked(block, scale_offset, activation, accumulate)
        key = (key, recipe)  # type: ignore[assignment]
    try:
        kernel = _calls[key]
    except (KeyError, TypeError):
        kernel = None
    if kernel is None:
        kernel = _prepare(call, out_dtype, constant_weights, num_sms, batch_invariant, recipe)
        if kernel is None:
            return out
        remember(_calls, key, kernel)
    kernel.launch(call, num_sms)
    return out


_known_recipe = functools.lru_cache(maxsize=256)(Recipe.checked)


@functools.lru_cache(maxsize=64)
def _out_dtype_name(dtype: Any) -> str:
    return dtype_among(dtype, _OUT_DTYPES, "out_dtype").name


def _checked_result(like: Any, call: Call, out_dtype: Any) -> Any:
    """The slow way to a result, which explains bad input and needs no attribute of an array."""
    name = dtype_among(out_dtype, _OUT_DTYPES, "out_dtype").name
    a, _, b, *_ = arguments = call.arguments
    if len(a.shape) != len(b.shape) or len(a.shape) not in (2, 3):
        _general_kernel(arguments)._signature.specialise(arguments, {})
    shape = (*a.shape[:-1], b.shape[-2])
    if name in FP8:
        return empty_quantized(like, shape, 1, 128, name, "f32")
    return empty(like, shape, name)


def _with_out_scale(arguments: Sequence[Argument]) -> list[Argument]:
    return [*arguments, _NO_ARGUMENT][:7]


def _general_kernel(arguments: Sequence[Argument]) -> Kernel:
    return matmul(len(arguments[0].shape) == len(arguments[2].shape) == 3)


def _has_usual_operands(arguments: Sequence[Argument], recipe: Recipe) -> bool:
    """Whether the main loop is that of `dense`, so that its choice of tiles applies."""
    a, out = arguments[0], arguments[5]
    return (
        (recipe.block, recipe.offset) == (BLOCK, NO_OFFSET)
        and _general_kernel(arguments) is matmul(False)
        and a.dtype in FP8
        and out.dtype not in FP8
        and len(arguments) == 6
    )


def _kernel_for(arguments: Sequence[Argument], recipe: Recipe) -> Kernel:
    is_plain = recipe == _PLAIN and _has_usual_operands(arguments, recipe)
    return dense if is_plain else _general_kernel(arguments)


class _Problem:
    """One weight shape on one device, with the options that bear on the choice of kernel."""

    def __init__(
        self,
        arguments: Sequence[Argument],
        device: Device,
        constant_weights: Any,
        num_sms: Any,
        batch_invariant: Any,
        recipe: Recipe = _PLAIN,
    ) -> None:
        self.n, self.k = arguments[2].shape[-2:]
        self.device, self.is_capped = restricted(device)
        self.options: dict[str, Any] = {
            "sms": usable_sms(device, num_sms),
            "target": self.device.target,
            "shared_memory": self.device.shared_memory,
            "constant_weights": switch(constant_weights, "constant_weights"),
            "batch_invariant": switch(batch_invariant, "batch_invariant"),
        }
        self.recipe, self.arguments = recipe, _with_out_scale(arguments)
        self.is_usual = _has_usual_operands(arguments, recipe)
        self.kernel = _kernel_for(arguments, recipe)
        self.constants = {} if self.kernel is dense else recipe.constants(self.arguments)
        self.constants["CONSTANT_WEIGHTS"] = self.options["constant_weights"]

    def rank(self, m: int) -> Iterable[Choice]:
        if self.is_usual:
            return _selection.rank(m, self.n, self.k, **self.options)
        sms, batch_invariant = self.options["sms"], self.options["batch_invariant"]
        return _matmul.rank(self.recipe, self.arguments, m, sms, batch_invariant)

    def cover(self) -> Iterable[Choice]:
        """Every choice that `rank` puts first for some M."""
        if self.is_usual:
            return _selection.cover(self.n, self.k, **self.options)
        ms = range(_FEW_ROWS + 1, 256 * self.options["sms"], 64)
        return dict.fromkeys(next(iter(self.rank(m))) for m in ms)

    def build(self, forms: Sequence[Form], choices: Iterable[Choice]) -> runtime.Kernel:
        """The kernel of the first choice that fits."""
        tilings = (Tiling({"BM": c.bm, "BN": c.bn, "BK": c.bk}, c.schedule) for c in choices)
        return first_that_fits(
            "scaled_mm", self.kernel, forms, self.constants, tilings, self.device, self.is_capped
        )


def _forms(arguments: Sequence[Argument], recipe: Recipe = _PLAIN) -> list[Form]:
    """What to compile for. The layouts of `a_scale`, which vary with M, are kept few."""
    kernel = _kernel_for(arguments, recipe)
    forms = kernel._signature.specialise(
        arguments if kernel is dense else _with_out_scale(arguments), {}
    )
    scales = forms[1]
    if not isinstance(scales, Layout):
        return forms
    if arguments[0].shape[-2] <= _FEW_ROWS:
        forms[1] = scales.with_any_strides().aligned_at_most(1)
    elif scales.alignment < MAX_ALIGNMENT:
        forms[1] = scales.aligned_at_most(4)
    return forms


def _prepare(
    call: Call,
    out_dtype: Any,
    constant_weights: Any,
    num_sms: Any,
    batch_invariant: Any,
    recipe: Recipe,
) -> runtime.Kernel | None:
    """The kernel for a call not seen before, or None if the result is empty."""
    arguments = call.arguments
    forms = _forms(arguments, recipe)
    device = runtime.device_of(call, matmul(False)._signature.names[: len(arguments)])
    out = arguments[5]
    asked = dtype_among(out_dtype, _OUT_DTYPES, "out_dtype").name
    if out_dtype is not bf16 and asked != out.dtype:
        raise ArgumentError(f"`out` has dtype {out.dtype}, but `out_dtype` is {asked}")
    problem = _Problem(arguments, device, constant_weights, num_sms, batch_invariant, recipe)
    return None if 0 in out.shape else problem.build(forms, problem.rank(out.shape[-2]))


def _default_device(index: int | None) -> tuple[Device, bool]:
    """The device to build for, and whether it is a GPU that kernels can be loaded onto."""
    if index is not None:
        return runtime.gpu(count_in("device", index, 0, 2**31 - 1)), True
    if _emulate.current.get() is not None:
        return runtime.EMULATOR, False
    torch = sys.modules.get("torch")
    if torch is not None and torch.cuda.is_initialized():
        return runtime.gpu(torch.cuda.current_device()), True
    return (runtime.gpu(), True) if runtime.has_gpu() else (_target.OFFLINE, False)


def precompile(
    n: int,
    k: int,
    *,
    dtype: Any = e4m3,
    scale_dtype: Any = f32,
    block: Sequence[int | None] = BLOCK,
    scale_offset: Sequence[int] = NO_OFFSET,
    bias_dtype: Any = None,
    activation: str | None = None,
    accumulate: bool = False,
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
    recipe = Recipe.checked(block, scale_offset, activation, accumulate)
    operand = dtype_among(dtype, (*FP8, "bf16", "f16"), "dtype")
    has_scales = scale_dtype is not None or operand.name in FP8
    scale = dtype_among(scale_dtype, SCALE, "scale_dtype") if has_scales else f32
    result = dtype_among(out_dtype, _OUT_DTYPES, "out_dtype")
    bias = None if bias_dtype is None else dtype_among(bias_dtype, REAL, "bias_dtype")[n]
    (_, depth), weight_blocks = recipe.scale_shapes(1, n, k)

    def arguments(m: int, a_scale: Annotation) -> list[Argument]:
        scales = (a_scale, scale[weight_blocks]) if has_scales else (None, None)
        tensors = operand[m, k], scales[0], operand[n, k], scales[1], bias, result[m, n]
        described = [_NO_ARGUMENT if t is None else stand_in(t, "") for t in tensors]
        if result.name in FP8:
            # As `scaled_mm` allocates them.
            described[5] = described[5]._replace(strides=(cdiv(n, 16) * 16, 1))
            out_scale = stand_in(f32[m, cdiv(n, 128)], "")
            described.append(out_scale._replace(strides=(1, cdiv(m, 4) * 4)))
        return described

    few = arguments(_FEW_ROWS, scale[_FEW_ROWS, depth])
    # A column-major layout is as aligned as M is.
    many = [arguments(m, scale[depth, m].T) for m in (128, 129, 130, 132)]
    many.append(arguments(128, scale[128, depth]))
    target, is_gpu = _default_device(device)
    problem = _Problem(few, target, constant_weights, num_sms, batch_invariant, recipe)

    def rankings(ms: Iterable[int]) -> dict[Choice, int]:
        return {next(iter(problem.rank(m))): m for m in ms}

    # An M that ranks a choice first also says what to fall back on.
    small, large = rankings(range(1, _FEW_ROWS + 1)), rankings(_larger_batches())
    jobs = [(tuple(_forms(few, recipe)), problem.rank(m)) for m in small.values()]
    for forms in dict.fromkeys(tuple(_forms(layout, recipe)) for layout in many):
        jobs += [(forms, problem.rank(m)) for m in large.values()]
        jobs += [
            (forms, [choice, *problem.rank(_FEW_ROWS + 1)])
            for choice in problem.cover()
            if choice not in small and choice not in large
        ]
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        kernels = list(pool.map(lambda job: problem.build(*job), jobs))
    for kernel in kernels if is_gpu else ():
        kernel.load(target.ordinal)


def _larger_batches() -> list[int]:
    return [*range(_FEW_ROWS + 1, 512, 16), 512, 513, 1024, 2048, 4096, 16384]

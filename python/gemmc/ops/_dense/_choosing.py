"""Chooses the kernel and the tiles of `scaled_mm`, for one call or ahead of time for every M."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from ... import runtime
from ...jit import _target
from ...jit._kernel import Kernel
from ...lang._dtypes import Annotation, bf16, e4m3, f32
from ...lang._layouts import MAX_ALIGNMENT, Layout
from ...lang._schedule import count_in
from ...lang._signature import Form, stand_in
from ...lang._sizes import cdiv
from ...runtime import Argument, Device, _emulate, bind
from .._fitting import Tiling, first_that_fits, restricted, usable_sms
from .._op import Choose
from .._options import FP8, OUT_DTYPES, REAL, SCALE, dtype_among, switch
from . import _matmul, _selection
from ._matmul import BLOCK, NO_OFFSET, Recipe
from ._selection import Choice
from .dense import dense
from .matmul import matmul

# Up to this M there are too few scales of `a` for their layout to matter, so one kernel takes all.
_FEW_ROWS = 64
_NO_ARGUMENT = bind(None).arguments[0]
_PLAIN = Recipe()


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


def chooser(recipe: Recipe, batch_invariant: bool) -> Choose:
    def choose(
        kernel: Kernel,
        arguments: Sequence[Argument],
        constants: Mapping[str, Any],
        device: Device,
        num_sms: int | None,
    ) -> runtime.Kernel:
        if arguments[6].kind == "none":
            arguments = arguments[:6]
        constant = constants["CONSTANT_WEIGHTS"]
        problem = _Problem(arguments, device, constant, num_sms, batch_invariant, recipe)
        return problem.build(_forms(arguments, recipe), problem.rank(arguments[5].shape[-2]))

    return choose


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
    result = dtype_among(out_dtype, OUT_DTYPES, "out_dtype")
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

"""A frozen layer's product where no tracer is watching, in as little Python as it can take.

In decoding, a layer's kernels take less time than the calls that lead to them. So a call here looks
up one plan, allocates its result and launches. It checks nothing that an earlier call of its kind
has passed, makes no views, and keeps its scratch memory from one call to the next. It
launches the same kernels as the ops would.

Each product returns None for a call that is out of the ordinary, such as one whose input is no
row-major matrix of the right width. The layer's general path then serves it, or refuses it.
"""

from __future__ import annotations

import functools
import inspect
import threading
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, cast

import torch

from ..._native import bind_matrices, retype
from ...ops import _dense, _linear, _quantize
from ...ops._op import Launchable, Op
from ...runtime import Call, Kernel, View, bind
from ...runtime._eager import needs_dispatcher
from ...runtime._workspace import WithTorchMemory
from ._weights import weight_of

# Above this many rows the kernels take longer than two allocations, and the memory would matter.
_MOST_ROWS_KEPT = 32

_Owner = tuple[int, int] | None
"""A thread and a stream. Their calls are in order, and so may share scratch memory. A CUDA graph
may be replayed on any stream, so a captured call has no owner."""
_Tensors = Mapping[str, torch.Tensor]
_WeightOptions = tuple[str, tuple[int | None, int | None], str, bool]
"""A layer's format, block, `activations` and `power_of_two`."""


def is_unobserved(x: torch.Tensor, weight: Any, bias: torch.Tensor | None) -> bool:
    """Whether neither a tracer, autograd nor a subclass of tensors must see a layer's call."""
    if type(x) is not torch.Tensor or type(weight) is not torch.Tensor:
        return False
    if torch.is_grad_enabled() and (
        x.requires_grad or weight.requires_grad or (bias is not None and bias.requires_grad)
    ):
        return False
    return not needs_dispatcher(torch, x)


def result_dtype(x: torch.Tensor) -> torch.dtype:
    kind = "cuda" if x.is_cuda else "cpu"
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else x.dtype


def _owner(x: torch.Tensor) -> _Owner:
    native, device = torch._C, x.get_device()
    if device >= 0 and native._cuda_isCurrentStreamCapturing():
        return None
    return threading.get_ident(), device >= 0 and native._cuda_getCurrentRawStream(device)


def _options(op: Op[Any], **given: object) -> tuple[object, ...]:
    """What `op.plan` takes for a call with these keywords."""
    parameters = inspect.signature(op.function).parameters
    _, _, *names = inspect.signature(op._make_plan).parameters
    return tuple(given[name] if name in given else parameters[name].default for name in names)


def _as_rows(call: Call, x: torch.Tensor, width: int) -> torch.Tensor | None:
    """The view of `x` that is the first argument of `call`, if it is a row-major matrix."""
    read = call.arguments[0]
    if len(read.shape) != 2 or read.shape[1] != width or read.strides[1] != 1:
        return None
    return x.as_strided(read.shape, read.strides)


class _Fp8Plan(NamedTuple):
    """For one kind of input, and any weight of one shape."""

    quantize: Kernel
    products: dict[bytes, Kernel | None]
    """By the key of the weight, its scales, the bias and the result."""
    like: torch.Tensor
    """An empty tensor with the result's dtype and device."""
    shape: tuple[int, ...]
    allocate: Callable[[], tuple[torch.Tensor, torch.Tensor]]
    """Memory for the quantised input."""
    kept: Call | None
    """The owner's, bound."""


def _kernel(plan: Launchable) -> Kernel | None:
    """A plan that takes its arguments in two parts. One that launches nothing does not."""
    return cast(Kernel, plan) if isinstance(plan, Kernel | WithTorchMemory) else None


def _plan_fp8(
    call: Call,
    arguments: tuple[torch.Tensor],
    shape: torch.Size,
    weight_shape: torch.Size,
    dtype: torch.dtype | None,
    block: tuple[int, int],
    constant: bool,
    power_of_two: bool,
    owner: _Owner,
) -> _Fp8Plan | None:
    (x,), (n, k) = arguments, weight_shape
    if (rows := _as_rows(call, x, k)) is None:
        return None
    like = x.new_empty(0, dtype=dtype)
    allocate = functools.partial(
        _quantize.empty_quantized, like, rows.shape, 1, block[1], "e4m3", "f32"
    )
    room = allocate()
    options = _options(_quantize.OP, block=(1, block[1]), power_of_two=power_of_two)
    quantize = _kernel(_quantize.OP.plan(bind(rows, *room), (rows, *room), options)[0])
    kept = bind(*room) if owner and len(rows) <= _MOST_ROWS_KEPT else None
    return quantize and _Fp8Plan(quantize, {}, like, (*shape[:-1], n), allocate, kept)


def fp8_product(
    x: torch.Tensor,
    weight: torch.Tensor,
    scale: torch.Tensor,
    bias: torch.Tensor | None,
    block: tuple[int, int],
    constant: bool,
    power_of_two: bool,
) -> torch.Tensor | None:
    owner = _owner(x)
    dtype = result_dtype(x) if torch._C._is_any_autocast_enabled() else None
    options = x.shape, weight.shape, dtype, block, constant, power_of_two, owner
    plan = _FP8.plan(rows := bind_matrices(x), (x,), options)
    if plan is None:
        return None
    quantize, products, like, shape, allocate, kept = plan
    room, out = kept or bind(*allocate()), like.new_empty(shape)
    rest = bind_matrices(weight, scale, bias, out)
    if (key := rest.key) not in products:
        operands = *allocate(), weight, scale, bias, out.flatten(0, -2), None
        given = _options(_dense.OP, block=block, constant_weights=constant)
        products[key] = _kernel(_dense.OP.plan(bind(*operands), operands, given))
    if (multiply := products[key]) is None:
        return None
    quantize.launch(rows, None, room)
    multiply.launch(room, None, rest)
    return out


class _WeightPlan(NamedTuple):
    multiply: Kernel
    shape: tuple[int, ...]
    layout: Call
    """How the kernel reads its inputs. It keeps no weight alive, as that may be offloaded."""
    workspace: torch.Tensor | None
    """The owner's."""


def _plan_weight(
    call: Call,
    arguments: tuple[torch.Tensor, _Tensors, torch.Tensor | None],
    shape: torch.Size,
    roles: tuple[str, ...],
    options: _WeightOptions,
    owner: _Owner,
) -> _WeightPlan | None:
    (x, tensors, bias), (format, block, activations, power_of_two) = arguments, options
    if x.dtype == torch.float32:
        return None
    weight = weight_of(format, tensors, block)
    n, k = weight.shape
    if (rows := _as_rows(call, x, k)) is None:
        return None
    inputs, out = (rows, *weight._tensors, bias), x.new_empty(len(rows), n)
    read, stored = ([a for a in c.arguments if a.kind != "none"] for c in (bind(*inputs), call))
    # The kernel's inputs must be views of the layer's tensors.
    if [each.address for each in read] != [each.address for each in stored]:
        return None
    layout = bind(*(View(0, a.dtype, a.shape, a.strides, False, a.device, None) for a in read))
    given = _options(
        _linear.OP, form=weight._format, activations=activations, power_of_two=power_of_two
    )
    whole, workspace = bind(*inputs, out), None
    multiply = _kernel(_linear.OP.plan(whole, (weight, *inputs, out), given))
    if isinstance(multiply, WithTorchMemory) and owner and len(rows) <= _MOST_ROWS_KEPT:
        multiply = multiply.inner
        workspace = x.new_empty(multiply.workspace_bytes(whole, None), dtype=torch.uint8)
    return multiply and _WeightPlan(multiply, (*shape[:-1], n), layout, workspace)


def weight_product(
    x: torch.Tensor,
    tensors: dict[str, torch.Tensor],
    bias: torch.Tensor | None,
    options: _WeightOptions,
) -> torch.Tensor | None:
    """`tensors` are by role, as `weight_of` takes them, and in the order of its arguments."""
    if "divisor" in tensors:
        tensors["global_scale"] = tensors.pop("divisor").reciprocal()
    call = bind_matrices(x, *tensors.values(), bias)
    plan = _WEIGHT.plan(call, (x, tensors, bias), (x.shape, tuple(tensors), options, _owner(x)))
    if plan is None:
        return None
    multiply, shape, layout, workspace = plan
    inputs, result = retype(call, layout), bind_matrices(out := x.new_empty(shape))
    if workspace is None:
        multiply.launch(inputs, None, result)
    else:
        multiply.launch(inputs, None, result, workspace.data_ptr(), workspace.nbytes)
    return out


_FP8, _WEIGHT = Op(fp8_product, _plan_fp8), Op(weight_product, _plan_weight)

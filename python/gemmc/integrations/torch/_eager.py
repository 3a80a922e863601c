"""A frozen layer's product where no tracer is watching, in as little Python as it can take.

In decoding, a layer's two kernels take less time than the calls that lead to them. So this goes
straight to the plans of `quantize` and `scaled_mm`, and keeps the quantised input's memory from one
call to the next. It launches the same kernels as those ops would.
"""

from __future__ import annotations

import inspect
import threading
from typing import Any, NamedTuple

import torch

from ...ops import _dense, _quantize
from ...ops._op import Launchable, Op
from ...runtime import Call, bind

# Above this many rows the kernels take longer than two allocations, and the memory would matter.
_MOST_ROWS_KEPT = 32


class _Plan(NamedTuple):
    quantize: Launchable
    multiply: Launchable
    kept: tuple[torch.Tensor, torch.Tensor] | None
    """Room for the quantised input. One thread uses it on one stream, so its calls are in order."""


def _options(op: Op[Any], **given: object) -> tuple[object, ...]:
    """What `op.plan` takes for a call with these keywords."""
    defaults = inspect.signature(op.function).parameters
    _, _, *names = inspect.signature(op._make_plan).parameters
    return tuple(given.get(name, defaults[name].default) for name in names)


def _room(x: torch.Tensor, block: tuple[int, int]) -> tuple[torch.Tensor, torch.Tensor]:
    return _quantize.empty_quantized(x, x.shape, 1, block[1], "e4m3", "f32")


def _plan(
    call: Call,
    arguments: tuple[torch.Tensor, ...],
    block: tuple[int, int],
    constant: bool,
    power_of_two: bool,
    owner: tuple[int, int] | None,
) -> _Plan:
    x, *others = arguments
    room = _room(x, block)
    options = _options(_quantize.OP, block=(1, block[1]), power_of_two=power_of_two)
    quantize, _ = _quantize.OP.plan(bind(x, *room), (x, *room), options)
    operands, options = (
        (*room, *others, None),
        _options(_dense.OP, block=block, constant_weights=constant),
    )
    return _Plan(
        quantize, _dense.OP.plan(bind(*operands), operands, options), room if owner else None
    )


def product(
    x: torch.Tensor,
    weight: torch.Tensor,
    scale: torch.Tensor,
    block: tuple[int, int],
    bias: torch.Tensor | None,
    dtype: torch.dtype,
    constant: bool,
    power_of_two: bool,
) -> torch.Tensor:
    rows, device, owner = x.shape[0], x.get_device(), None
    # A graph may be replayed on any stream, so it gets memory of its own.
    if rows <= _MOST_ROWS_KEPT and (device < 0 or not torch._C._cuda_isCurrentStreamCapturing()):
        owner = threading.get_ident(), device >= 0 and torch._C._cuda_getCurrentRawStream(device)
    out = x.new_empty(rows, weight.shape[0], dtype=dtype)
    arguments = x, weight, scale, bias, out
    plan = _PRODUCT.plan(bind(*arguments), arguments, (block, constant, power_of_two, owner))
    values, scales = plan.kept or _room(x, block)
    plan.quantize.launch(bind(x, values, scales), None)
    plan.multiply.launch(bind(values, scales, weight, scale, bias, out), None)
    return out


_PRODUCT = Op(product, _plan)

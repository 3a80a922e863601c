"""What both plugins do for a layer: compile for it as it loads, run it, and say so in the log."""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import torch

from ... import ops
from ..._errors import DeviceError
from ...jit._precompiling import precompiling, token_counts
from ...jit._target import default_device
from ...ops._weight import Weight

NOT_INVARIANT = "gemmc's 4-bit kernels are not batch-invariant"

_compiled: set[Hashable] = set()


def device_obstacle() -> str | None:
    """Why this process's GPU cannot run gemmc's kernels, if it cannot."""
    try:
        default_device(torch.cuda.current_device() if torch.cuda.is_available() else None)
    except DeviceError as error:
        return str(error)
    return None


@functools.cache
def report(engine: str, layers: str, obstacle: str | None = None) -> None:
    """Logs, once, what runs such layers. The logger is a child of the engine's."""
    where = f"keep {engine}'s kernel: {obstacle}" if obstacle else "run on gemmc"
    logging.getLogger(f"{engine.lower()}.gemmc").info("gemmc: %s %s", layers, where)


def _describe(value: object) -> Hashable:
    if isinstance(value, torch.Tensor):
        return value.shape, value.stride(), value.dtype, value.device
    if isinstance(value, Weight):
        return value.format, _describe(value._tensors)
    return tuple(map(_describe, value)) if isinstance(value, tuple | list) else value


def precompile(kind: tuple[object, ...], most: int, run: Callable[[int], object]) -> None:
    """Builds the kernels of `run(tokens)`. Layers whose `kind` is alike share them."""
    key = _describe(kind), most
    if key not in _compiled:
        with torch.no_grad(), precompiling():
            for count in token_counts(most):
                run(count)
        _compiled.add(key)


def linear(x: torch.Tensor, weight: Weight, bias: torch.Tensor | None) -> torch.Tensor:
    """For `x[..., K]`, which is multiplied as it is."""
    rows = x.reshape(-1, x.shape[-1]).contiguous()
    return ops.linear(rows, weight, bias=bias, constant_weights=True).view(
        *x.shape[:-1], weight.shape[0]
    )


def precompile_linear(
    weight: Weight, bias: torch.Tensor | None, most: int, dtype: torch.dtype
) -> None:
    x = weight.values.new_empty(most, weight.shape[1], dtype=dtype)

    def run(count: int) -> None:
        # A row-parallel layer adds its bias on one rank only.
        for added in {None, bias}:
            linear(x[:count], weight, added)

    precompile((weight, bias, dtype), most, run)


@dataclass(frozen=True)
class Experts:
    """One layer's options. Its weights come with each call, since an engine may replace them."""

    batch_invariant: bool
    alpha: float = 1.0
    beta: float = 0.0
    limit: float | None = None
    interleaved: bool = False
    power_of_two: bool = False
    id_dtype: torch.dtype = torch.int32

    def __call__(
        self,
        x: torch.Tensor,
        ids: torch.Tensor,
        factors: torch.Tensor,
        *weights: torch.Tensor | Weight | None,
        **tensors: Any,
    ) -> None:
        """Engines nearly always give these forms already. Another would need its own kernels."""
        ops.moe(
            *(x.contiguous(), ids.to(self.id_dtype).contiguous(), factors.float().contiguous()),
            *weights,
            **tensors,
            alpha=self.alpha,
            beta=self.beta,
            limit=self.limit,
            interleaved=self.interleaved,
            power_of_two=self.power_of_two,
            batch_invariant=self.batch_invariant,
        )

    def precompile(
        self,
        most: int,
        top: int,
        dtype: torch.dtype,
        *weights: torch.Tensor | Weight | None,
        **tensors: torch.Tensor | None,
    ) -> None:
        """For up to `most` tokens that each choose `top` experts. `weights` starts with `w13`."""
        w13: Any = weights[0]
        like = w13.values if isinstance(w13, Weight) else w13
        # Nothing is launched, so nothing need be filled.
        x = like.new_empty(most, w13.shape[2], dtype=dtype)
        factors = like.new_empty(most, top, dtype=torch.float32)
        ids = like.new_empty(most, top, dtype=self.id_dtype)

        def run(count: int) -> None:
            self(x[:count], ids[:count], factors[:count], *weights, **tensors, out=x[:count])

        precompile((self, top, dtype, *weights, *tensors.items()), most, run)

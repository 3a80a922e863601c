"""Stacks a checkpoint's experts, a linear layer to each projection, for a model that fuses them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ..._errors import ArgumentError
from ..torch._frozen import as_scale
from ._experts import QuantizedExperts, parts
from ._files import Checkpoint
from ._names import Place

# What checkpoints call the gate, up and down projections.
_PROJECTIONS = [("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2")]
_WEIGHTS = {"gate_up_proj", "down_proj"}


def is_fused_expert(place: Place, module: torch.nn.Module) -> bool:
    """Whether a tensor belongs to one of the experts that `module` holds in stacks."""
    own = (*module.parameters(recurse=False), *module.buffers(recurse=False))
    return len(place.rest) > 1 and place.rest[0].isdigit() and any(x.dim() == 3 for x in own)


def _is_swiglu(module: Any) -> bool:
    """Tries the module's gating, on values large enough to meet any clamp."""
    steps = torch.tensor([0.25, 1, 3, 30, 3000], dtype=torch.float32, device="cpu")
    pairs = torch.cartesian_prod(*[torch.cat([-steps, steps])] * 2)
    gate, up = pairs.chunk(2, dim=1)
    try:
        actual = (
            module._apply_gate(pairs)
            if hasattr(module, "_apply_gate")
            else module.act_fn(gate) * up
        )
    except (AttributeError, RuntimeError, TypeError):
        return False
    return bool(torch.allclose(actual, torch.nn.functional.silu(gate) * up, 1e-4, 1e-4))


def _obstacle(module: Any) -> str | None:
    """Why `module` does not compute what `moe` does, if it does not."""
    if isinstance(module, QuantizedExperts):
        return None
    names = {name.removesuffix("_scale_inv") for name in module.state_dict()}
    if names != _WEIGHTS:
        return f"it holds {', '.join(sorted(names))}, and not just gate_up_proj and down_proj"
    # transformers sets these on experts that follow its common interface.
    if getattr(module, "is_transposed", True) or not getattr(module, "is_concatenated", True):
        return "its weights are not known to be a gate's rows and then an up projection's"
    return None if _is_swiglu(module) else "its activation is not plain SwiGLU"


class Experts:
    """The tensors of one fused module, checked against it.

    `tensors` gives the checkpoint's name for each, by the parts of its name within the module.
    """

    def __init__(
        self, checkpoint: Checkpoint, name: str, module: Any, tensors: Mapping[tuple[str, ...], str]
    ) -> None:
        self._checkpoint, self._name = checkpoint, name
        if obstacle := _obstacle(module):
            raise self._refusal(obstacle)
        count, h, f = module.down_proj.shape
        seen = {key[1] for key in tensors}
        self._projections = next((p for p in _PROJECTIONS if seen & {*p}), _PROJECTIONS[0])
        keys = [(str(i), name, "weight") for i in range(count) for name in self._projections]
        if lacking := [key for key in keys if key not in tensors]:
            raise self._refusal(f"the checkpoint has no `{'.'.join(lacking[0])}` for it")
        if extra := sorted({key for key in tensors if key[-1] in ("weight", "bias")} - {*keys}):
            raise self._refusal(f"it has no place for `{tensors[extra[0]]}`")
        self._weights = [tensors[key] for key in keys]
        for weight, shape in zip(self._weights, [[f, h], [f, h], [h, f]] * count, strict=True):
            if (stored := checkpoint._entries[weight].shape) != shape:
                raise self._refusal(f"`{weight}` must have shape {shape}, not {stored}")
        self._check_one_dtype(self._weights)
        self._scales: list[str] = []
        if checkpoint._entries[self._weights[0]].is_fp8:
            if checkpoint.block != (128, 128):
                raise self._refusal(f"their blocks must be (128, 128), not {checkpoint.block}")
            self._scales = [checkpoint._scales[w.removesuffix(".weight")] for w in self._weights]
            self._check_one_dtype(self._scales)

    def _refusal(self, reason: str) -> ArgumentError:
        return ArgumentError(f"cannot load the experts of `{self._name}`: {reason}")

    def _check_one_dtype(self, names: Sequence[str]) -> None:
        found = {self._checkpoint._entries[name].dtype: name for name in names}
        if len(found) > 1:
            raise self._refusal(
                " but ".join(f"`{name}` is {dtype}" for dtype, name in found.items())
            )

    def _stacks(self, names: Sequence[str], device: torch.device) -> list[torch.Tensor]:
        gate, down = (self._checkpoint._mapped(names[i]) for i in (0, 2))
        shapes = (2 * gate.shape[0], gate.shape[1]), down.shape
        stacks = [gate.new_empty(len(names) // 3, *shape, device=device) for shape in shapes]
        for name, view in zip(names, parts(*stacks), strict=True):
            view.copy_(self._checkpoint._mapped(name))
        return stacks

    def weights(self, device: torch.device) -> list[torch.Tensor]:
        """`gate_up_proj` and `down_proj`, in the checkpoint's dtype."""
        return self._stacks(self._weights, device)

    def layer(self, device: torch.device) -> QuantizedExperts:
        scales = [as_scale(stack) for stack in self._stacks(self._scales, device)]
        return QuantizedExperts(self.weights(device), scales, self._projections)

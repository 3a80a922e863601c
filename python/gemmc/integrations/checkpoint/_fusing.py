"""Reads a checkpoint's experts for a model that fuses them into two 3-D tensors.

Most checkpoints have a linear layer for each projection of each expert. Some have the two stacks.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ..._errors import ArgumentError
from ..torch._frozen import as_scale
from ._experts import Gating, QuantizedExperts, parts
from ._files import STACKS, Checkpoint
from ._names import Place
from ._replacing import is_patched

_Tensors = Mapping[tuple[str, ...], str]
# What checkpoints call the gate, up and down projections.
_PROJECTIONS = [("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2")]


def is_fused_expert(place: Place, module: torch.nn.Module, is_fp8: bool) -> bool:
    """Whether a tensor belongs to the experts that `module` holds in stacks."""
    own = (*module.parameters(recurse=False), *module.buffers(recurse=False))
    is_of_one = len(place.rest) > 1 and place.rest[0].isdigit()
    is_of_all = is_fp8 and len(place.rest) == 1 and place.rest[0] in STACKS
    return (is_of_one or is_of_all) and any(x.dim() == 3 for x in own)


def _number(module: object, name: str) -> float | None:
    value = getattr(module, name, getattr(module, f"swiglu_{name}", None))
    return float(value) if isinstance(value, int | float) and 0 < value < 3e38 else None


def _gating_of(module: Any) -> Gating | None:
    """The options with which `moe` has the module's activation, if there are any.

    The module's attributes only suggest them. They are tried on values that meet any clamp.
    """
    if isinstance(module, QuantizedExperts):
        return module.gating
    alpha, limit = _number(module, "alpha"), _number(module, "limit")
    sizes = [0.25, 1, 3, 30, 3000, *([0.9 * limit, 1.1 * limit] if limit else [])]
    steps = torch.tensor(sizes, dtype=torch.float32, device="cpu")
    pairs = torch.cartesian_prod(*[torch.cat([-steps, steps])] * 2)
    gate, up = pairs.chunk(2, dim=1)
    try:
        actual = (
            module._apply_gate(pairs)
            if hasattr(module, "_apply_gate")
            else module.act_fn(gate) * up
        )
    except (AttributeError, RuntimeError, TypeError):
        return None
    for each in itertools.starmap(
        Gating, itertools.product([1.0, alpha or 1.0], [0.0, 1.0], [None, limit])
    ):
        cap = each.limit or math.inf
        capped = gate.clamp(max=cap)
        ours = capped * torch.sigmoid(each.alpha * capped) * (up.clamp(-cap, cap) + each.beta)
        if torch.allclose(actual, ours, 1e-4, 1e-4):
            return each
    return None


def _obstacle(module: Any) -> str | None:
    """Why `module` does not hold and use its weights as `moe` does, if it does not."""
    if isinstance(module, QuantizedExperts):
        return None
    names = {name.removesuffix("_scale_inv") for name in module.state_dict()}
    if names != {*STACKS}:
        return f"it holds {', '.join(sorted(names))}, and not just gate_up_proj and down_proj"
    # transformers sets these on experts that follow its common interface.
    if getattr(module, "is_transposed", True) or not getattr(module, "is_concatenated", True):
        return "its weights are not known to be a gate's rows and then an up projection's"
    # One `forward` is torch.nn.Module's, and one is that of the interface.
    if is_patched(module) or sum("forward" in vars(base) for base in type(module).__mro__) > 2:
        return f"its `forward`, in {type(module).__name__}, overrides that of its base class"
    return None


class Experts:
    """The tensors of one fused module, checked against it.

    `tensors` gives the checkpoint's name for each, by the parts of its name within the module.
    """

    def __init__(self, checkpoint: Checkpoint, name: str, module: Any, tensors: _Tensors) -> None:
        self._checkpoint, self._name = checkpoint, name
        if obstacle := _obstacle(module):
            raise self._refusal(obstacle)
        if (gating := _gating_of(module)) is None:
            raise self._refusal(
                "its activation is not plain SwiGLU, nor a clamped one that `moe` has"
            )
        self._gating = gating
        self._projections: Sequence[str] = ()
        self._is_transposed = False
        if all(len(key) == 1 for key in tensors):
            self._weights = self._find_stacks(tensors, *module.down_proj.shape)
        else:
            self._weights = self._find_layers(tensors, *module.down_proj.shape)
        self._check_one_dtype(self._weights)
        self._scales: list[str] = []
        if checkpoint._entries[self._weights[0]].is_fp8:
            if checkpoint.block != (128, 128):
                raise self._refusal(f"their blocks must be (128, 128), not {checkpoint.block}")
            self._scales = [checkpoint._scales[weight] for weight in self._weights]
            self._check_one_dtype(self._scales)
        self.unused = sorted({*tensors.values()} - {*self._weights})

    def _find_layers(self, tensors: _Tensors, count: int, h: int, f: int) -> list[str]:
        seen = {part for key in tensors for part in key}
        self._projections = next((p for p in _PROJECTIONS if seen & {*p}), _PROJECTIONS[0])
        keys = [(str(i), name, "weight") for i in range(count) for name in self._projections]
        if lacking := [key for key in keys if key not in tensors]:
            raise self._refusal(f"the checkpoint has no `{'.'.join(lacking[0])}` for it")
        parameters = {key for key in tensors if key[-1] in ("weight", "bias", *STACKS)}
        if extra := sorted(parameters - {*keys}):
            raise self._refusal(f"it has no place for `{tensors[extra[0]]}`")
        weights = [tensors[key] for key in keys]
        for weight, shape in zip(weights, [[f, h], [f, h], [h, f]] * count, strict=True):
            if (stored := self._checkpoint._entries[weight].shape) != shape:
                raise self._refusal(f"`{weight}` must have shape {shape}, not {stored}")
        return weights

    def _find_stacks(self, tensors: _Tensors, count: int, h: int, f: int) -> list[str]:
        """Qwen3-VL stores each matrix transposed. At most one is square, so the shapes tell."""
        if lacking := [name for name in STACKS if (name,) not in tensors]:
            raise self._refusal(f"the checkpoint has no `{lacking[0]}` in FP8 for it")
        weights = [tensors[name,] for name in STACKS]
        stored = [self._checkpoint._entries[weight].shape for weight in weights]
        plain, transposed = [[count, 2 * f, h], [count, h, f]], [[count, h, 2 * f], [count, f, h]]
        if stored not in (plain, transposed):
            raise self._refusal(
                f"`{weights[0]}` and `{weights[1]}` must have shapes {plain} or {transposed}, "
                f"not {stored}"
            )
        self._is_transposed = stored == transposed
        return weights

    def _refusal(self, reason: str) -> ArgumentError:
        return ArgumentError(f"cannot load the experts of `{self._name}`: {reason}")

    def _check_one_dtype(self, names: Sequence[str]) -> None:
        found = {self._checkpoint._entries[name].dtype: name for name in names}
        if len(found) > 1:
            raise self._refusal(
                " but ".join(f"`{name}` is {dtype}" for dtype, name in found.items())
            )

    def _stacks(self, names: Sequence[str], device: torch.device) -> list[torch.Tensor]:
        if not self._projections:
            stored = [self._checkpoint.tensor(name, device) for name in names]
            return [stack.mT.contiguous() if self._is_transposed else stack for stack in stored]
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
        return QuantizedExperts(
            self.weights(device),
            scales,
            self._projections,
            self._gating,
            self._checkpoint._power_of_two,
        )

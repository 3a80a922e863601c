"""Reads a checkpoint's experts for a model that fuses them into two 3-D tensors.

Most checkpoints have a linear layer for each projection of each expert. Some have the two stacks.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.nn import functional

from ..._errors import ArgumentError
from ..torch._frozen import as_scale
from ._experts import Gating, QuantizedExperts, WeightExperts, parts
from ._files import STACKS, Checkpoint
from ._names import Place
from ._replacing import is_patched
from ._schemes import Scheme

_Tensors = Mapping[tuple[str, ...], str]
# What checkpoints call the gate, up and down projections.
_PROJECTIONS = [("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2")]
_FUNCTIONS = {
    "gelu": functional.gelu,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
    "relu2": lambda x: functional.relu(x) ** 2,
}


def is_fused_expert(place: Place, module: torch.nn.Module, is_quantised: bool) -> bool:
    """Whether a tensor belongs to the experts that `module` holds in stacks."""
    own = (*module.parameters(recurse=False), *module.buffers(recurse=False))
    is_of_one = len(place.rest) > 1 and place.rest[0].isdigit()
    is_of_all = is_quantised and len(place.rest) == 1 and place.rest[0] in STACKS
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
    steps = torch.tensor(sizes, dtype=torch.float64, device="cpu")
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
    shapes = [(1.0, "silu"), (alpha or 1.0, "silu"), *((1.0, name) for name in _FUNCTIONS)]
    for (slope, name), beta, bound in itertools.product(shapes, [0.0, 1.0], [None, limit]):
        cap = bound or math.inf
        capped = gate.clamp(max=cap)
        ours = (
            capped * torch.sigmoid(slope * capped) if name == "silu" else _FUNCTIONS[name](capped)
        )
        if torch.allclose(actual.double(), ours * (up.clamp(-cap, cap) + beta), 1e-4, 1e-4):
            return Gating(slope, beta, bound, name)
    return None


def _obstacle(module: Any, stack: Scheme | None) -> str | None:
    """Why `module` does not hold and use its weights as `moe` does, if it does not.

    `stack` is how the checkpoint stores `down_proj`, if it does so other than in block FP8.
    """
    if isinstance(module, QuantizedExperts):
        return None
    names = {name.removesuffix("_scale_inv") for name in module.state_dict()}
    needed = [*STACKS, *(f"{name}_bias" for name in STACKS if stack and "bias" in stack.names)]
    if names != {*needed}:
        return f"it holds {', '.join(sorted(names))}, and not just {' and '.join(needed)}"
    # transformers sets these on experts that follow its common interface. gpt-oss's blocks have
    # one form whatever the module's is, and its rows are in the module's order.
    is_usual = not getattr(module, "is_transposed", True) and getattr(
        module, "is_concatenated", True
    )
    if not is_usual and not (
        stack and stack.format == "mxfp4" and hasattr(module, "is_transposed")
    ):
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
        if obstacle := _obstacle(module, checkpoint._schemes.get(tensors.get((STACKS[1],), ""))):
            raise self._refusal(obstacle)
        if (gating := _gating_of(module)) is None:
            raise self._refusal("its activation is not plain SwiGLU, nor another that `moe` has")
        self._gating = gating
        self._projections: Sequence[str] = ()
        self._is_transposed = False
        if isinstance(module, QuantizedExperts):
            count, h, f = module.num_experts, module.hidden_dim, module.intermediate_dim
            self._is_interleaved = getattr(module, "options", {}).get("interleaved", False)
        else:
            count, h, f = (module.down_proj.mT if module.is_transposed else module.down_proj).shape
            self._is_interleaved = not getattr(module, "is_concatenated", True)
        find = self._find_stacks if all(len(key) == 1 for key in tensors) else self._find_layers
        self._weights = find(tensors, count, h, f)
        self._check_one_dtype(self._weights)
        self._scales: list[str] = []
        if self._weights[0] in checkpoint._schemes:
            self._check_schemes()
        elif checkpoint._entries[self._weights[0]].kind:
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
            raise self._refusal(f"the checkpoint has no `{lacking[0]}` in FP8 or 4 bits for it")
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

    def _check_schemes(self) -> None:
        """To be stacked, the tensors of one role must be alike in every projection."""
        schemes = [self._checkpoint._schemes.get(name) for name in self._weights]
        if self._is_transposed:
            raise self._refusal("only block FP8 is read from transposed stacks")
        forms: dict[tuple[str, bool], tuple[str, object]] = {}
        for index, (name, scheme) in enumerate(zip(self._weights, schemes, strict=True)):
            if scheme is None or schemes[0] is None or scheme.suffixes != schemes[0].suffixes:
                raise self._refusal(f"`{name}` is not stored as `{self._weights[0]}` is")
            for role, part in scheme.names.items() if self._projections else ():
                tensor, is_down = self._checkpoint._mapped(part), index % 3 == 2
                first, form = forms.setdefault(
                    (role, is_down), (part, (tensor.dtype, tensor.shape))
                )
                if form != (tensor.dtype, tensor.shape):
                    raise self._refusal(f"`{part}` differs in dtype or shape from `{first}`")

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
        gate, down = (torch.atleast_1d(self._checkpoint._mapped(names[i])) for i in (0, 2))
        count = len(names) // 3
        stacks = [
            gate.new_empty(count, 2 * len(gate), *gate.shape[1:], device=device),
            down.new_empty(count, *down.shape, device=device),
        ]
        for name, view in zip(names, parts(*stacks), strict=True):
            view.copy_(self._checkpoint._mapped(name))
        return stacks

    def weights(self, device: torch.device) -> list[torch.Tensor]:
        """`gate_up_proj` and `down_proj`, in the checkpoint's dtype."""
        return self._stacks(self._weights, device)

    def layer(self, device: torch.device) -> QuantizedExperts:
        if self._weights[0] in self._checkpoint._schemes:
            return self._layer_of_weights(device)
        scales = [as_scale(stack) for stack in self._stacks(self._scales, device)]
        return QuantizedExperts(
            self.weights(device),
            scales,
            self._projections,
            self._gating,
            self._checkpoint._power_of_two,
        )

    def _layer_of_weights(self, device: torch.device) -> WeightExperts:
        checkpoint = self._checkpoint
        schemes = [checkpoint._schemes[name] for name in self._weights]
        first = schemes[0]
        stacks = {
            role: self._stacks([s.names[role] for s in schemes], device) for role in first.names
        }
        return WeightExperts(
            first.format,
            {role: [first.laid_out(role, x) for x in pair] for role, pair in stacks.items()},
            first.suffixes,
            [role for role, name in first.names.items() if not checkpoint._mapped(name).dim()],
            self._projections,
            self._gating,
            checkpoint._options(first) | {"interleaved": self._is_interleaved},
        )

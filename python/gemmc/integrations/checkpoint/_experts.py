"""The layer that stands in for the fused experts of transformers 5."""

# PyTorch is opaque to the type checker.
# mypy: disable-error-code="misc"

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from ...ops import moe
from ..torch._frozen import Frozen, exactly_for
from ..torch._weights import weight_of, without_gradient
from ._files import STACKS


def parts(gate_up: torch.Tensor, down: torch.Tensor) -> Iterator[torch.Tensor]:
    """Views of each expert's gate, up and down projections in turn, or of their scales."""
    for expert in range(len(down)):
        yield from (*gate_up[expert].chunk(2), down[expert])


class Gating(NamedTuple):
    """The arguments of `gemmc.ops.moe` that describe an expert's activation."""

    alpha: float = 1.0
    beta: float = 0.0
    limit: float | None = None
    activation: str = "silu"

    def options(self) -> dict[str, Any]:
        return dict(zip(self._fields, self, strict=True))


class QuantizedExperts(Frozen):
    """Gated experts in block FP8, stacked as `gemmc.ops.moe` takes them.

    Its state has the form of the checkpoint that it came from: a linear layer for each of
    `projections` of each expert or, if there are no `projections`, the stacks themselves.
    """

    # For layers that were pickled without them.
    gating, power_of_two = Gating(), False

    def __init__(
        self,
        weights: Sequence[torch.Tensor],
        scales: Sequence[torch.Tensor],
        projections: Sequence[str],
        gating: Gating,
        power_of_two: bool,
    ) -> None:
        super().__init__()
        for name, weight, scale in zip(STACKS, weights, scales, strict=True):
            self.register_buffer(name, weight)
            self.register_buffer(f"{name}_scale_inv", scale)
        self.num_experts, self.hidden_dim, self.intermediate_dim = self.down_proj.shape
        self.projections, self.gating, self.power_of_two = tuple(projections), gating, power_of_two
        self._pass_for_parameters()

    def _pass_for_parameters(self) -> None:
        """To save stacks, transformers finds them with `get_parameter`, which checks the type."""
        for name, stack in () if self.projections else self._buffers.items():
            self._buffers[name] = torch.nn.Parameter(stack, requires_grad=False)

    def _apply(self, function: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        super()._apply(function, recurse)
        self._pass_for_parameters()
        return self

    def forward(
        self, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
    ) -> torch.Tensor:
        tensors = hidden_states, top_k_index, top_k_weights
        return without_gradient(self._run, "fused quantised experts", *tensors)

    def _run(self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        first = self.gate_up_proj, self.gate_up_proj_scale_inv
        second = self.down_proj, self.down_proj_scale_inv
        # As a layer of its own, the up projection starts its scales afresh, even where the gate
        # ends inside a block.
        offset = 0 if self.projections and self.intermediate_dim % 128 else None
        return moe(
            x,
            ids,
            weights,
            *first,
            *second,
            scale_offset=offset,
            **self.gating.options(),
            power_of_two=self.power_of_two,
        )

    def extra_repr(self) -> str:
        sizes = ("num_experts", "hidden_dim", "intermediate_dim")
        return ", ".join(f"{size}={getattr(self, size)}" for size in sizes)

    def _views(self, prefix: str) -> dict[str, torch.Tensor]:
        if not self.projections:
            return {prefix + name: stack.detach() for name, stack in self._buffers.items()}
        layers = [
            f"{prefix}{i}.{name}" for i in range(self.num_experts) for name in self.projections
        ]
        views = {}
        for kind in ("", "_scale_inv"):
            stacks = self._buffers[f"gate_up_proj{kind}"], self._buffers[f"down_proj{kind}"]
            for layer, view in zip(layers, parts(*stacks), strict=True):
                views[f"{layer}.weight{kind}"] = view
        return views

    def _save_to_state_dict(self, state: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        # Files have no place for the room between rows of scales.
        state.update({name: view.contiguous() for name, view in self._views(prefix).items()})

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        *_, missing, unexpected, errors = rest
        views = self._views(prefix)
        unexpected += [name for name in state if name.startswith(prefix) and name not in views]
        for name, view in views.items():
            if name not in state:
                missing.append(name)
            elif state[name].shape != view.shape:
                shapes = list(view.shape), list(state[name].shape)
                errors.append(f"`{name}` must have shape {shapes[0]}, not {shapes[1]}")
            elif view.is_meta:
                errors.append(f"`{name}` is on the meta device; call `to_empty` first")
            else:
                view.copy_(exactly_for(view, state[name], name).detach())


class WeightExperts(QuantizedExperts):
    """Gated experts in any other format. Each of a weight's tensors is stacked as the weight is."""

    def __init__(
        self,
        format: str,
        stacks: Mapping[str, Sequence[torch.Tensor]],
        suffixes: Mapping[str, str],
        scalars: Sequence[str],
        projections: Sequence[str],
        gating: Gating,
        options: Mapping[str, Any],
    ) -> None:
        """`stacks` and `suffixes` are by role, as in a Scheme. `options` go to `moe`.

        The roles in `scalars` have no dimension in each projection's own tensor.
        """
        Frozen.__init__(self)
        self.format, self.suffixes, self.scalars = format, dict(suffixes), tuple(scalars)
        self.projections, self.gating, self.options = tuple(projections), gating, dict(options)
        for role, pair in stacks.items():
            for stack, tensor in zip(STACKS, pair, strict=True):
                self.register_buffer(self._name(stack, role), tensor)
        down = weight_of(format, self._tensors(STACKS[1]))
        self.num_experts, self.hidden_dim, self.intermediate_dim = down.shape
        self._pass_for_parameters()

    def _name(self, stack: str, role: str) -> str:
        return f"{stack}_{self.suffixes[role]}".removesuffix("_")

    def _tensors(self, stack: str) -> dict[str, torch.Tensor]:
        return {role: getattr(self, self._name(stack, role)) for role in self.suffixes}

    def _run(self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        first, second = self._tensors(STACKS[0]), self._tensors(STACKS[1])
        # With one scale for each tensor, the gate and the up projection have one each.
        is_halved = self.format == "fp8" and first["scales"].numel() == 2 * self.num_experts
        return moe(
            x,
            ids,
            weights,
            w13=weight_of(self.format, first, (self.intermediate_dim, None) if is_halved else None),
            w2=weight_of(self.format, second),
            w13_bias=first.get("bias"),
            w2_bias=second.get("bias"),
            **self.gating.options(),
            **self.options,
        )

    def _views(self, prefix: str) -> dict[str, torch.Tensor]:
        if not self.projections:
            return super()._views(prefix)
        layers = [
            f"{prefix}{i}.{name}" for i in range(self.num_experts) for name in self.projections
        ]
        views = {}
        for role, suffix in self.suffixes.items():
            stacks = (self._buffers[self._name(stack, role)] for stack in STACKS)
            for layer, view in zip(layers, parts(*stacks), strict=True):
                views[f"{layer}.{suffix}"] = view[0] if role in self.scalars else view
        return views

"""SGLang's INT4 layers from compressed-tensors checkpoints, by `linear` and `moe`.

SGLang would repack these weights for Marlin as they load. For a layer that gemmc serves, the hooks
skip that, and mark the layer so that its calls come here.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.layers.moe.token_dispatcher.standard import StandardCombineInput
from sglang.srt.layers.quantization.compressed_tensors.schemes import (
    CompressedTensorsWNA16,
    CompressedTensorsWNA16MoE,
)
from sglang.srt.layers.quantization.mxfp8_input import batch_invariant_or_deterministic
from sglang.srt.plugins.hook_registry import HookRegistry, HookType

from ...ops._weight import Weight
from . import _serving
from ._sglang_fp8 import most_tokens, routing_obstacle, run_experts

_STACKS = "w13", "w2"


def register() -> None:
    for scheme, load, apply in (
        (CompressedTensorsWNA16, _load_linear, _apply_linear),
        (CompressedTensorsWNA16MoE, _load_experts, _apply_experts),
    ):
        name = f"{scheme.__module__}.{scheme.__name__}"
        HookRegistry.register(f"{name}.process_weights_after_loading", load, HookType.AROUND)
        HookRegistry.register(f"{name}.apply_weights", apply, HookType.AROUND)


def _obstacle(bits: int, group: int, is_reordered: bool) -> str | None:
    if bits != 4 or group not in (32, 64, 128) or is_reordered:
        return "gemmc takes 4 bits, in groups of 32, 64 or 128 neighbours"
    if batch_invariant_or_deterministic():
        return _serving.NOT_INVARIANT
    return _serving.device_obstacle()


def _weight_of(layer: Any) -> Weight:
    zeros = getattr(layer, "weight_zero_point", None)
    return Weight(layer.weight_packed, layer.weight_scale, format="int4", zero_points=zeros)


def _load_linear(own: Callable[..., None], scheme: Any, layer: Any) -> None:
    obstacle = _obstacle(32 // scheme.pack_factor, scheme.group_size, scheme.has_g_idx)
    _serving.report("SGLang", "integer linear layers", obstacle)
    if obstacle:
        own(scheme, layer)
        return
    _serving.precompile_linear(_weight_of(layer), layer.bias, most_tokens(), layer.params_dtype)
    layer.runs_on_gemmc = True


def _apply_linear(
    own: Callable[..., torch.Tensor],
    scheme: Any,
    layer: Any,
    x: torch.Tensor,
    bias: torch.Tensor | None,
) -> torch.Tensor:
    if getattr(layer, "runs_on_gemmc", False):
        return _serving.linear(x, _weight_of(layer), bias)
    return own(scheme, layer, x, bias)


def _parts(layer: Any, stack: str) -> list[torch.Tensor]:
    """The values and the scales, which SGLang keeps transposed."""
    return [getattr(layer, f"{stack}_weight_{name}") for name in ("packed", "scale")]


def _weights_of(layer: Any) -> tuple[Weight | None, ...]:
    w13, w2 = (Weight(*(part.mT for part in _parts(layer, s)), format="int4") for s in _STACKS)
    return w13, None, w2


def _load_experts(own: Callable[..., None], scheme: Any, layer: Any) -> None:
    config, is_reordered = scheme.moe_runner_config, scheme.actorder not in (None, "static")
    obstacle = routing_obstacle(config) or _obstacle(
        scheme.num_bits, scheme.group_size, is_reordered
    )
    if config.activation != "silu" or type(scheme) is not CompressedTensorsWNA16MoE:
        obstacle = obstacle or "moe does not have their activation, or SGLang chose another scheme"
    if not scheme.sym:
        obstacle = obstacle or "SGLang takes their zero points in AWQ's order"
    sizes = f"{layer.hidden_size} x {layer.intermediate_size_per_partition}"
    _serving.report("SGLang", f"integer experts of {sizes}", obstacle)
    if obstacle:
        own(scheme, layer)
        return
    for stack in _STACKS:
        for part in _parts(layer, stack):
            # Rows become contiguous. The shape stays, so that weights can be loaded again.
            part.data = part.data.mT.contiguous().mT
    experts = _serving.Experts(batch_invariant=False, limit=config.swiglu_limit)
    experts.precompile(most_tokens(), config.top_k, config.params_dtype, *_weights_of(layer))
    layer.gemmc_experts = experts


def _apply_experts(
    own: Callable[..., StandardCombineInput], scheme: Any, layer: Any, dispatch_output: Any
) -> StandardCombineInput:
    if (experts := getattr(layer, "gemmc_experts", None)) is None:
        return own(scheme, layer, dispatch_output)
    return run_experts(experts, dispatch_output, scheme.moe_runner_config, *_weights_of(layer))

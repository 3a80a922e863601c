"""SGLang's INT4 layers from compressed-tensors, GPTQ and AWQ checkpoints, by `linear` and `moe`.

SGLang would repack these weights for Marlin as they load. For a layer that gemmc serves, the hooks
skip that, and mark the layer so that its calls come here.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.layers.moe.token_dispatcher.standard import StandardCombineInput
from sglang.srt.layers.quantization.awq.schemes import AWQMarlinLinearScheme
from sglang.srt.layers.quantization.compressed_tensors.schemes import (
    CompressedTensorsWNA16,
    CompressedTensorsWNA16MoE,
)
from sglang.srt.layers.quantization.gptq.schemes import GPTQMarlinLinearScheme
from sglang.srt.plugins.hook_registry import HookRegistry, HookType

from ...ops._weight import Weight
from . import _serving
from ._sglang_layers import (
    experts_of,
    four_bit_obstacle,
    most_tokens,
    routing_obstacle,
    run_experts,
    serves,
)

_STACKS = "w13", "w2"
# Where AWQ puts each of eight neighbouring codes in their word.
_AWQ_PLACES = (0, 4, 1, 5, 2, 6, 3, 7)


def register() -> None:
    for scheme, load, apply in (
        (CompressedTensorsWNA16, _load_linear, _apply_linear),
        (GPTQMarlinLinearScheme, _load_gptq, _apply_linear),
        (AWQMarlinLinearScheme, _load_awq, _apply_linear),
        (CompressedTensorsWNA16MoE, _load_experts, _apply_experts),
    ):
        name = f"{scheme.__module__}.{scheme.__name__}"
        HookRegistry.register(f"{name}.process_weights_after_loading", load, HookType.AROUND)
        HookRegistry.register(f"{name}.apply_weights", apply, HookType.AROUND)


def _obstacle(bits: int, group: int, is_reordered: bool) -> str | None:
    if bits != 4 or group not in (32, 64, 128) or is_reordered:
        return "gemmc takes 4 bits, in groups of 32, 64 or 128 neighbours"
    return four_bit_obstacle()


def _weight_of(layer: Any) -> Weight:
    zeros = getattr(layer, "weight_zero_point", None)
    return Weight(layer.weight_packed, layer.weight_scale, format="int4", zero_points=zeros)


def _adopt(layer: Any) -> None:
    _serving.precompile_linear(_weight_of(layer), layer.bias, most_tokens(), layer.params_dtype)
    layer.runs_on_gemmc = True


def _load_linear(own: Callable[..., None], scheme: Any, layer: Any) -> None:
    obstacle = _obstacle(32 // scheme.pack_factor, scheme.group_size, scheme.has_g_idx)
    if serves(layer, "integer linear layers", obstacle):
        _adopt(layer)
    else:
        own(scheme, layer)


def _adopt_transposed(layer: Any, **tensors: torch.Tensor) -> None:
    """Replaces GPTQ's or AWQ's tensors by `tensors`, which have the names of compressed-tensors."""
    for name, tensor in {**tensors, "weight_scale": layer.scales.data}.items():
        layer.register_parameter(name, torch.nn.Parameter(tensor.T.contiguous(), False))
    del layer.qweight, layer.qzeros, layer.scales
    _adopt(layer)


def _load_gptq(own: Callable[..., None], scheme: Any, layer: Any) -> None:
    """SGLang gives this scheme only symmetric weights."""
    config = scheme.quant_config
    obstacle = _obstacle(config.weight_bits, config.group_size, config.desc_act)
    if serves(layer, "GPTQ linear layers", obstacle):
        _adopt_transposed(layer, weight_packed=layer.qweight.data)
    else:
        own(scheme, layer)


def _from_awq(words: torch.Tensor, dimension: int) -> torch.Tensor:
    """AWQ's codes, packed along `dimension` instead and with the first in the lowest bits."""
    places = words.new_tensor(_AWQ_PLACES)
    codes = (words[..., None] >> 4 * places & 15).flatten(1).movedim(dimension, -1)
    shifted = codes.unflatten(-1, (-1, 8)) << 4 * places.sort().values
    return shifted.sum(-1, dtype=torch.int32).movedim(-1, dimension)


def _load_awq(own: Callable[..., None], scheme: Any, layer: Any) -> None:
    config = scheme.quant_config
    if serves(layer, "AWQ linear layers", _obstacle(config.weight_bits, config.group_size, False)):
        values, zeros = _from_awq(layer.qweight.data, 0), _from_awq(layer.qzeros.data, 1)
        _adopt_transposed(layer, weight_packed=values, weight_zero_point=zeros)
    else:
        own(scheme, layer)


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
    obstacle = routing_obstacle(config, replaces_marlin=True) or _obstacle(
        scheme.num_bits, scheme.group_size, is_reordered
    )
    if config.gemm1_alpha is not None or type(scheme) is not CompressedTensorsWNA16MoE:
        obstacle = obstacle or "moe does not have their activation, or SGLang chose another scheme"
    if not scheme.sym:
        obstacle = obstacle or "SGLang takes their zero points in AWQ's order"
    if not serves(layer, experts_of("integer", layer), obstacle):
        own(scheme, layer)
        return
    for stack in _STACKS:
        for part in _parts(layer, stack):
            # Rows become contiguous. The shape stays, so that weights can be loaded again.
            part.data = part.data.mT.contiguous().mT
    experts = _serving.Experts(batch_invariant=False, limit=config.swiglu_limit or None)
    experts.precompile(most_tokens(), config.top_k, config.params_dtype, *_weights_of(layer))
    layer.gemmc_experts = experts


def _apply_experts(
    own: Callable[..., StandardCombineInput], scheme: Any, layer: Any, dispatch_output: Any
) -> StandardCombineInput:
    if (experts := getattr(layer, "gemmc_experts", None)) is None:
        return own(scheme, layer, dispatch_output)
    return run_experts(experts, dispatch_output, scheme.moe_runner_config, *_weights_of(layer))

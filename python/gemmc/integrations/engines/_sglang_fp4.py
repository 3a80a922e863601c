"""SGLang's MXFP4 and NVFP4 layers, by `linear` and `moe`.

On Hopper, SGLang's many methods for these formats (compressed-tensors, ModelOpt, gpt-oss and
DeepSeek-V4) all bring a layer's tensors into one form, and then call one of four functions that
repack them for Marlin. The hooks replace those functions. A layer that gemmc serves keeps the
tensors as they are.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.layers.moe.token_dispatcher.standard import StandardCombineInput
from sglang.srt.plugins.hook_registry import HookRegistry, HookType

from ...ops._weight import Weight
from . import _serving
from ._sglang_layers import (
    QUANTIZATION,
    experts_of,
    four_bit_obstacle,
    most_tokens,
    routing_obstacle,
    run_experts,
    serves,
)

_GROUPS = {"mxfp4": 32, "nvfp4": 16}


def register() -> None:
    marlin = f"{QUANTIZATION}.marlin_utils_fp4"
    hooks: dict[str, Callable[..., object]] = {
        f"{marlin}.apply_fp4_marlin_linear": _apply_linear,
        "sglang.srt.layers.moe.fused_moe_triton.layer.FusedMoE.run_moe_core": _apply_experts,
    }
    for format in _GROUPS:
        for infix, load in (("", _load_linear), ("moe_", _load_experts)):
            name = f"{marlin}.prepare_{infix}{format}_layer_for_marlin"
            hooks[name] = functools.update_wrapper(functools.partial(load, format), load)
    for name, hook in hooks.items():
        HookRegistry.register(name, hook, HookType.AROUND)


def _weight(values: torch.Tensor, scales: torch.Tensor, factor: torch.Tensor | None) -> Weight:
    """Only NVFP4 has a `factor` for the whole matrix."""
    format = "mxfp4" if factor is None else "nvfp4"
    return Weight(values, scales, format=format, global_scale=factor)


def _load_linear(format: str, own: Callable[..., None], layer: Any) -> None:
    if not serves(layer, f"{format.upper()} linear layers", four_bit_obstacle()):
        own(layer)
        return
    factor = layer.weight_global_scale if format == "nvfp4" else None
    weight, bias = _weight(layer.weight, layer.weight_scale, factor), getattr(layer, "bias", None)
    _serving.precompile_linear(weight, bias, most_tokens(), layer.params_dtype)
    # Marlin's function sees only tensors. It always has this one, so None marks the layer as ours.
    layer.workspace = None


def _apply_linear(own: Callable[..., torch.Tensor], **given: Any) -> torch.Tensor:
    if given["workspace"] is not None:
        return own(**given)
    weight = _weight(given["weight"], given["weight_scale"], given["weight_global_scale"])
    return _serving.linear(given["input"], weight, given["bias"])


def _first(layer: Any, *names: str) -> Any:
    """The methods do not agree on names."""
    return next((x for name in names if (x := getattr(layer, name, None)) is not None), None)


@dataclasses.dataclass(frozen=True)
class _Experts:
    format: str
    experts: _serving.Experts
    config: Any
    """The layer's `MoeRunnerConfig`."""

    def operands(self, layer: Any, h: int) -> tuple[list[Weight | None], dict[str, Any]]:
        """For tokens of `h` values. SGLang pads that size for Marlin, and these views undo it."""
        (w13, s13, b13), (w2, s2, b2) = (
            (
                getattr(layer, f"{stack}_weight"),
                _first(layer, f"{stack}_weight_scale", f"{stack}_weight_scale_inv"),
                _first(layer, f"{stack}_weight_bias", f"{stack}_bias"),
            )
            for stack in ("w13", "w2")
        )
        is_nvfp4 = self.format == "nvfp4"
        f13, f2 = (layer.w13_weight_scale_2, layer.w2_weight_scale_2) if is_nvfp4 else (None, None)
        first = _weight(w13[..., : h // 2], s13[..., : h // _GROUPS[self.format]], f13)
        biases = {"w13_bias": b13, "w2_bias": None if b2 is None else b2[:, :h]}
        return [first, None, _weight(w2[:, :h], s2[:, :h], f2)], biases


def _load_experts(format: str, own: Callable[..., None], layer: Any, **options: object) -> None:
    config = layer.moe_runner_config
    obstacle = routing_obstacle(config, replaces_marlin=True) or four_bit_obstacle()
    if not serves(layer, experts_of(format.upper(), layer), obstacle):
        own(layer, **options)
        return
    # gpt-oss's activation. SGLang has already put its gate's rows before the others.
    is_shifted = config.gemm1_alpha is not None
    experts = _serving.Experts(
        batch_invariant=False,
        alpha=config.gemm1_alpha if is_shifted else 1.0,
        beta=1.0 if is_shifted else 0.0,
        limit=config.gemm1_clamp_limit if is_shifted else config.swiglu_limit or None,
    )
    if format == "mxfp4":
        # For these, SGLang's router has applied it already.
        config = dataclasses.replace(config, routed_scaling_factor=None)
    layer.gemmc_fp4_experts = ours = _Experts(format, experts, config)
    weights, biases = ours.operands(layer, layer.hidden_size)
    experts.precompile(most_tokens(), config.top_k, config.params_dtype, *weights, **biases)


def _apply_experts(
    own: Callable[..., StandardCombineInput], layer: Any, dispatch_output: Any
) -> StandardCombineInput:
    if (ours := getattr(layer, "gemmc_fp4_experts", None)) is None:
        return own(layer, dispatch_output)
    weights, biases = ours.operands(layer, dispatch_output.hidden_states.shape[-1])
    return run_experts(ours.experts, dispatch_output, ours.config, *weights, **biases)

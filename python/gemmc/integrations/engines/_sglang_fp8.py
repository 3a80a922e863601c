"""SGLang's FP8 layers, by `scaled_mm` and `moe`.

SGLang keeps, in each layer's quantisation method, the function that multiplies. A hook replaces
that function for a layer that gemmc can serve, and leaves any other layer as it is.
"""

# SGLang is opaque to the type checker.
# mypy: disable-error-code="misc"

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.layers.moe.token_dispatcher.standard import StandardCombineInput
from sglang.srt.layers.quantization import fp8_utils
from sglang.srt.layers.quantization.mxfp8_input import batch_invariant_or_deterministic
from sglang.srt.plugins.hook_registry import HookRegistry, HookType

from ... import ops
from ...lang._sizes import cdiv
from . import _serving
from ._sglang_layers import (
    QUANTIZATION,
    experts_of,
    most_tokens,
    routing_obstacle,
    run_experts,
    serves,
)

_COMPRESSED = "compressed_tensors.schemes.compressed_tensors_w8a8_fp8.CompressedTensorsW8A8Fp8"


def register() -> None:
    for target, hook in (
        ("fp8.Fp8LinearMethod", _adopt_linear),
        (_COMPRESSED, _adopt_linear),
        ("fp8.Fp8MoEMethod", _adopt_experts),
    ):
        name = f"{QUANTIZATION}.{target}.process_weights_after_loading"
        HookRegistry.register(name, hook, HookType.AFTER)
    name = f"{QUANTIZATION}.fp8_utils.apply_fp8_linear"
    HookRegistry.register(name, _multiply_by_channels, HookType.AROUND)


def _rounds_scales(method: Any) -> bool:
    return getattr(getattr(method, "quant_config", None), "scale_fmt", None) == "ue8m0"


@dataclasses.dataclass(frozen=True)
class _Linear:
    """It is called as SGLang calls `w8a8_block_fp8_linear`."""

    block: tuple[int | None, int | None]
    power_of_two: bool
    batch_invariant: bool

    def __call__(
        self,
        input: torch.Tensor,
        weight: torch.Tensor,
        block_size: object,
        weight_scale: torch.Tensor,
        input_scale: torch.Tensor | None = None,
        bias: torch.Tensor | None = None,
        weight_bf16: torch.Tensor | None = None,
    ) -> torch.Tensor:
        rows, depth = input.reshape(-1, input.shape[-1]).contiguous(), self.block[1]
        if input_scale is None:
            operand = ops.quantize(rows, block=(1, depth), power_of_two=self.power_of_two)
        else:
            operand = rows, _in_aligned_columns(input_scale.reshape(len(rows), -1))
        result = ops.scaled_mm(
            *(*operand, weight, weight_scale),
            block=self.block,
            bias=bias,
            # As in the CUTLASS kernel that it replaces.
            fast_accum=depth is None,
            out_dtype=input.dtype if input_scale is None else torch.bfloat16,
            constant_weights=True,
            batch_invariant=self.batch_invariant,
        )
        return result.view(*input.shape[:-1], len(weight))


def _in_aligned_columns(scales: torch.Tensor) -> torch.Tensor:
    """The layout that `quantize` gives, for which the kernels are already built."""
    if scales.stride(0) == 1 and scales.stride(1) % 4 == 0:
        return scales
    count, depth = scales.shape
    return scales.new_empty(depth, (count + 3) // 4 * 4).T[:count].copy_(scales)


def _linear_obstacle(
    method: Any, layer: Any, weight: torch.Tensor, scale: torch.Tensor, block: tuple[Any, Any]
) -> str | None:
    if not fp8_utils.get_fp8_gemm_runner_backend().is_auto():
        return "--fp8-gemm-backend names another"
    if any(
        getattr(method, name, False) for name in ("use_marlin", "use_mxfp8", "block_fp8_as_mxfp8")
    ):
        return "SGLang has repacked their weights"
    if block[0] not in (None, 1, 32, 64, 128) or block[1] not in (None, 32, 64, 128):
        return "scaled_mm has no such blocks"
    shape = [cdiv(size, step or size) for size, step in zip(weight.shape, block, strict=False)]
    if weight.dtype != torch.float8_e4m3fn or [*scale.shape] != shape or weight.stride(-1) != 1:
        return "their weights are not a plain FP8 matrix with its scales"
    if weight.shape[1] % 16:
        return f"TMA cannot carry rows of {weight.shape[1]} bytes"
    if getattr(layer, "input_scale", None) is not None:
        return "their activations have a static scale"
    return None


def _adopt_linear(_: None, method: Any, layer: Any) -> None:
    scale = layer.weight_scale_inv if hasattr(layer, "weight_scale_inv") else layer.weight_scale
    if blocks := method.weight_block_size:
        weight, block = layer.weight, tuple(blocks)
        layers = f"FP8 linear layers with blocks of {block[0]} x {block[1]}"
    else:
        weight, scale = layer.weight.T, scale.reshape(-1, 1)
        block = None if len(scale) == 1 else 1, None
        layers = "FP8 linear layers scaled by channel or tensor"
    if not serves(layer, layers, _linear_obstacle(method, layer, weight, scale, block)):
        return
    linear = _Linear(block, _rounds_scales(method), batch_invariant_or_deterministic())
    most = most_tokens()
    x = weight.new_empty(most, weight.shape[1], dtype=layer.params_dtype)
    # A row-parallel layer adds its bias on one rank only.
    for bias in {None, layer.bias}:
        _serving.precompile(
            (linear, x.dtype, weight, scale, bias),
            most,
            lambda count, bias=bias: linear(x[:count], weight, block, scale, bias=bias),
        )
    if blocks:
        method.w8a8_block_fp8_linear = linear
    else:
        # `apply_fp8_linear` is a plain function, which sees only the tensors.
        layer.weight.gemmc_linear = linear


def _multiply_by_channels(
    own: Callable[..., torch.Tensor], *arguments: Any, **keywords: Any
) -> torch.Tensor:
    linear = getattr(keywords.get("weight"), "gemmc_linear", None)
    scales = keywords.get("input_scale"), keywords.get("input_scale_ub")
    if linear is None or arguments or scales[0] is not None or scales[1] is not None:
        return own(*arguments, **keywords)
    weight, scale = keywords["weight"].T, keywords["weight_scale"].reshape(-1, 1)
    return linear(keywords["input"], weight, None, scale, bias=keywords.get("bias"))


def _experts_obstacle(method: Any, layer: Any) -> str | None:
    config, runner = method.moe_runner_config, getattr(method, "runner", None)
    if obstacle := routing_obstacle(config):
        return obstacle
    if runner is None or not runner.runner_backend.is_triton() or runner.fused_func is None:
        return "SGLang has chosen another runner than its fused Triton one"
    blocks = method.weight_block_size, method.w2_weight_block_size or [128, 128]
    is_fp8 = layer.w13_weight.dtype == torch.float8_e4m3fn and not method.use_mxfp8
    if not is_fp8 or any(list(block or ()) != [128, 128] for block in blocks):
        return "moe takes FP8 weights in blocks of 128 x 128"
    is_shifted = config.gemm1_alpha is not None
    # Without a shift, this limit caps the gate after SiLU, where moe caps it before.
    differs = config.gate_up_interleaved if is_shifted else config.gemm1_clamp_limit is not None
    return "moe does not have their activation" if differs else None


def _adopt_experts(_: None, method: Any, layer: Any) -> None:
    # The methods for DeepSeek-V4's MXFP4 experts borrow an FP8 one, which never gets a runner.
    if not hasattr(method, "moe_runner_config"):
        return
    if not serves(layer, experts_of("FP8", layer), _experts_obstacle(method, layer)):
        return
    runner, config = method.runner, method.runner.config
    is_shifted = config.gemm1_alpha is not None
    experts = _serving.Experts(
        batch_invariant=batch_invariant_or_deterministic(),
        alpha=config.gemm1_alpha if is_shifted else 1.0,
        beta=1.0 if is_shifted else 0.0,
        limit=config.gemm1_clamp_limit if is_shifted else config.swiglu_limit or None,
        power_of_two=_rounds_scales(method),
    )
    weights, biases = _weights_of(method.get_triton_quant_info(layer))
    experts.precompile(most_tokens(), config.top_k, config.params_dtype, *weights, **biases)
    # Weights may be loaded again, as in reinforcement learning.
    own = getattr(runner.fused_func, "own", runner.fused_func)
    runner.fused_func = _FusedExperts(experts, own)


def _weights_of(info: Any) -> tuple[tuple[torch.Tensor, ...], dict[str, torch.Tensor | None]]:
    weights = info.w13_weight, info.w13_scale, info.w2_weight, info.w2_scale
    return weights, {"w13_bias": info.b13, "w2_bias": info.b2}


@dataclasses.dataclass(frozen=True)
class _FusedExperts:
    """It is called as SGLang calls a runner's `fused_func`."""

    experts: _serving.Experts
    own: Callable[..., StandardCombineInput]

    def __call__(self, dispatched: Any, info: Any, config: Any) -> StandardCombineInput:
        if dispatched.hidden_states_pre_quant is not None:
            # Context parallelism may have gathered the tokens in FP8 alone.
            return self.own(dispatched, info, config)
        weights, biases = _weights_of(info)
        return run_experts(self.experts, dispatched, config, *weights, **biases)

"""What SGLang's layers need from the plugin, whatever their format."""

from __future__ import annotations

from typing import Any

import torch
from sglang.srt.distributed.device_communicators.pynccl_allocator import use_symmetric_memory
from sglang.srt.layers.dp_attention import is_allocation_symmetric
from sglang.srt.layers.moe.token_dispatcher.standard import StandardCombineInput
from sglang.srt.layers.moe.utils import get_moe_a2a_backend, get_moe_runner_backend
from sglang.srt.layers.quantization.mxfp8_input import batch_invariant_or_deterministic
from sglang.srt.runtime_context import (
    get_lora,
    get_parallel,
    get_schedule,
    max_prefill_buffer_tokens,
)

from ...ops._weight import Weight
from . import _serving

QUANTIZATION = "sglang.srt.layers.quantization"


def most_tokens() -> int:
    """With data-parallel attention, a layer may get every rank's tokens."""
    tokens = max_prefill_buffer_tokens() or get_schedule().max_prefill_tokens
    return int(tokens * get_parallel().attn_dp_size)


def serves(layer: Any, kind: str, obstacle: str | None) -> bool:
    """Whether gemmc takes a layer of this kind, which the log then says."""
    obstacle = obstacle or _serving.device_obstacle()
    _serving.report("SGLang", kind, obstacle)
    layer.is_reported_by_gemmc = True
    return obstacle is None


def is_reported(layer: Any) -> bool:
    return hasattr(layer, "is_reported_by_gemmc")


def experts_of(format: str, layer: Any) -> str:
    """Their name in the log."""
    return f"{format} experts of {layer.hidden_size} x {layer.intermediate_size_per_partition}"


def four_bit_obstacle() -> str | None:
    return _serving.NOT_INVARIANT if batch_invariant_or_deterministic() else None


def routing_obstacle(config: Any, replaces_marlin: bool = False) -> str | None:
    """Why `moe` cannot stand between this layer's routing and its results, if it cannot."""
    backend = get_moe_runner_backend()
    # SGLang itself sets the flag to Marlin for some 4-bit models.
    if not (backend.is_auto() or (replaces_marlin and backend.is_marlin())):
        return "--moe-runner-backend names another"
    if not get_moe_a2a_backend().is_none():
        return "the all-to-all delivers tokens already in FP8, or grouped by expert"
    if get_lora().enable_lora or get_lora().lora_paths:
        return "LoRA needs the results between their two products"
    if config.no_combine or config.apply_router_weight_on_input:
        return "moe weighs and sums the experts' results"
    if config.activation != "silu" or not config.is_gated:
        return "moe does not have their activation"
    return None


def run_experts(
    experts: _serving.Experts,
    dispatched: Any,
    config: Any,
    *weights: torch.Tensor | Weight | None,
    **biases: torch.Tensor | None,
) -> StandardCombineInput:
    """Under expert parallelism, SGLang has given -1 to each expert of another rank."""
    x, (factors, ids, _) = dispatched.hidden_states, dispatched.topk_output
    if config.routed_scaling_factor not in (None, 1.0):
        factors = factors.float() * config.routed_scaling_factor
    out = x
    # SGLang's Marlin experts, which 4-bit ones replace, leave their input as it was.
    if not config.inplace or isinstance(weights[0], Weight):
        # The all-reduce that follows may need its input in this pool.
        with use_symmetric_memory(get_parallel().tp_group, disabled=not is_allocation_symmetric()):
            out = torch.empty_like(x)
    experts(x, ids, factors, *weights, **biases, out=out)
    return StandardCombineInput(hidden_states=out)

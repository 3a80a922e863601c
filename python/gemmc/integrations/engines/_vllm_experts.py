"""vLLM's block-FP8 experts, by `moe`. vLLM routes the tokens and moves them between ranks."""

# vLLM is opaque to the type checker.
# mypy: disable-error-code="misc"

from __future__ import annotations

from typing import Any

import torch
from vllm import envs
from vllm.model_executor.layers.fused_moe import modular_kernel
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.fused_moe.config import (
    FusedMoEConfig,
    FusedMoEParallelConfig,
    FusedMoEQuantConfig,
)
from vllm.model_executor.layers.fused_moe.topk_weight_and_reduce import TopKWeightAndReduceNoOP
from vllm.model_executor.layers.quantization.utils.quant_utils import (
    QuantKey,
    kFp8Dynamic128Sym,
    kFp8Static128BlockSym,
)

from . import _serving
from ._vllm_linear import rounds_scales, vllm_config


class GemmcExperts(modular_kernel.FusedMoEExpertsModular):
    KIND = "FP8"

    def __init__(self, moe_config: FusedMoEConfig, quant_config: FusedMoEQuantConfig) -> None:
        super().__init__(moe_config, quant_config)
        gating, parallel = self.activation_config, moe_config.moe_parallel_config
        # vLLM's SiLU takes a limit, but neither of the other two.
        is_shifted = moe_config.activation != MoEActivation.SILU
        self._experts = _serving.Experts(
            batch_invariant=bool(envs.VLLM_BATCH_INVARIANT),
            alpha=gating.alpha if is_shifted else 1.0,
            beta=gating.beta if is_shifted else 0.0,
            limit=gating.clamp_limit,
            interleaved=moe_config.activation == MoEActivation.SWIGLUOAI,
            power_of_two=self.KIND == "FP8" and rounds_scales(),
            id_dtype=torch.int64 if parallel.use_deepep_ht_kernels else torch.int32,
        )

    @staticmethod
    def is_supported_config(
        cls: type[GemmcExperts], moe_config: FusedMoEConfig, *others: Any
    ) -> tuple[bool, str | None]:
        base = modular_kernel.FusedMoEExperts
        obstacle = (
            _serving.device_obstacle() or base.is_supported_config(cls, moe_config, *others)[1]
        )
        sizes = f"{moe_config.hidden_dim} x {moe_config.intermediate_size_per_partition}"
        _serving.report("vLLM", f"{cls.KIND} experts of {sizes}", obstacle)
        return obstacle is None, obstacle

    @staticmethod
    def activation_format() -> modular_kernel.FusedMoEActivationFormat:
        return modular_kernel.FusedMoEActivationFormat.Standard

    @property
    def expects_unquantized_inputs(self) -> bool:
        return True

    @staticmethod
    def _supports_current_device() -> bool:
        return True

    @staticmethod
    def _supports_no_act_and_mul() -> bool:
        return False

    @staticmethod
    def _supports_batch_invariance() -> bool:
        return True

    @staticmethod
    def _supports_quant_scheme(
        weight_key: QuantKey | None, activation_key: QuantKey | None
    ) -> bool:
        return (weight_key, activation_key) == (kFp8Static128BlockSym, kFp8Dynamic128Sym)

    @staticmethod
    def _supports_activation(activation: MoEActivation) -> bool:
        return activation in (MoEActivation.SILU, MoEActivation.SWIGLUOAI_UNINTERLEAVE)

    @staticmethod
    def _supports_parallel_config(parallel: FusedMoEParallelConfig) -> bool:
        """The other all-to-alls deliver tokens already in FP8, or grouped by expert."""
        return bool(
            not parallel.use_all2all_kernels
            or parallel.use_ag_rs_all2all_kernels
            or parallel.use_deepep_ht_kernels
        )

    def finalize_weight_and_reduce_impl(self) -> TopKWeightAndReduceNoOP:
        return TopKWeightAndReduceNoOP()

    def workspace_shapes(
        self, M: int, N: int, K: int, *_: object, **__: object
    ) -> tuple[tuple[int, ...], ...]:
        """Only a result. `moe` takes its scratch from PyTorch's allocator."""
        return (0,), (0,), (M, K)

    def _weights(self, w13: torch.Tensor, w2: torch.Tensor) -> tuple[Any, ...]:
        """As `moe` takes them."""
        return w13, self.w1_scale, w2, self.w2_scale

    def process_weights_after_loading(self, layer: torch.nn.Module) -> None:
        config = self.moe_config
        # Every rank's tokens may come here.
        ranks = config.moe_parallel_config.dp_size * config.moe_parallel_config.pcp_size
        self._experts.precompile(
            vllm_config().scheduler_config.max_num_batched_tokens * ranks,
            config.experts_per_token,
            config.in_dtype,
            *self._weights(layer.w13_weight, layer.w2_weight),
            expert_map=layer.expert_map,
            w13_bias=self.w1_bias,
            w2_bias=self.w2_bias,
        )

    def apply(
        self,
        output: torch.Tensor,
        hidden_states: torch.Tensor,
        w1: torch.Tensor,
        w2: torch.Tensor,
        topk_weights: torch.Tensor,
        topk_ids: torch.Tensor,
        *,
        expert_map: torch.Tensor | None,
        apply_router_weight_on_input: bool,
        **_: object,
    ) -> None:
        # vLLM has then applied them already.
        factors = torch.ones_like(topk_weights) if apply_router_weight_on_input else topk_weights
        self._experts(
            *(hidden_states, topk_ids, factors),
            *self._weights(w1, w2),
            expert_map=expert_map,
            w13_bias=self.w1_bias,
            w2_bias=self.w2_bias,
            out=output,
        )

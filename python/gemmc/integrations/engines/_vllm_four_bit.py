"""vLLM's layers with 4-bit weights, by `linear` and `moe`. Activations keep their 16 bits."""

# vLLM is opaque to the type checker.
# mypy: disable-error-code="misc"

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from vllm import envs
from vllm.model_executor.kernels.linear.mixed_precision.MPLinearKernel import (
    MPLinearKernel,
    MPLinearLayerConfig,
)
from vllm.model_executor.kernels.linear.mxfp4.base import MxFp4LinearKernel
from vllm.model_executor.kernels.linear.nvfp4.base import NvFp4LinearKernel
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.fused_moe.config import (
    FusedMoEQuantConfig,
    int4_w4a16_moe_quant_config,
    mxfp4_w4a16_moe_quant_config,
    nvfp4_w4a16_moe_quant_config,
)
from vllm.model_executor.layers.fused_moe.oracle.base import make_moe_kernel
from vllm.model_executor.layers.fused_moe.oracle.mxfp4 import Mxfp4MoeBackend
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe import (
    compressed_tensors_moe_w4a4_mxfp4 as packed_mxfp4,
)
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe import (
    compressed_tensors_moe_w4a4_nvfp4 as packed_nvfp4,
)
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe import (
    compressed_tensors_moe_wna16 as wna16,
)
from vllm.model_executor.layers.quantization.modelopt import ModelOptNvFp4FusedMoE
from vllm.model_executor.layers.quantization.mxfp4 import GptOssMxfp4MoEMethod, Mxfp4MoEMethod
from vllm.model_executor.layers.quantization.online.requantization import is_requantization_source
from vllm.model_executor.parameter import permute_param_layout_
from vllm.scalar_type import scalar_types

from ...ops._weight import Weight
from . import _serving
from ._vllm_experts import GemmcExperts
from ._vllm_linear import vllm_config

_Verdict = tuple[bool, str | None]


def _verdict(format: str, obstacle: str | None = None) -> _Verdict:
    if envs.VLLM_BATCH_INVARIANT:
        obstacle = _serving.NOT_INVARIANT
    obstacle = _serving.device_obstacle() or obstacle
    _serving.report("vLLM", f"{format} linear layers", obstacle)
    return obstacle is None, obstacle


class _Linear:
    def _weight(self, layer: torch.nn.Module) -> Weight:
        """Made for each call, since vLLM may move a layer's tensors."""
        raise NotImplementedError

    @classmethod
    def is_supported(cls, compute_capability: int | None = None) -> _Verdict:
        return True, None

    @classmethod
    def executed_activation_key(cls, requested: object) -> None:
        """Activations are not quantised, as in all of vLLM's 4-bit kernels for Hopper."""

    def process_weights_after_loading(self, layer: torch.nn.Module) -> None:
        config = vllm_config()
        most, dtype = config.scheduler_config.max_num_batched_tokens, config.model_config.dtype
        _serving.precompile_linear(self._weight(layer), getattr(layer, "bias", None), most, dtype)

    def apply_weights(
        self, layer: torch.nn.Module, x: torch.Tensor, bias: torch.Tensor | None = None
    ) -> torch.Tensor:
        return _serving.linear(x, self._weight(layer), bias)


class GemmcInt4Linear(_Linear, MPLinearKernel):
    @classmethod
    def get_min_capability(cls) -> int:
        return 90

    @classmethod
    def can_implement(cls, config: MPLinearLayerConfig) -> _Verdict:
        codes, obstacle = scalar_types.uint4 if config.zero_points else scalar_types.uint4b8, None
        if config.weight_type != codes or config.act_type not in (torch.bfloat16, torch.float16):
            obstacle = f"linear does not multiply {config.weight_type} by {config.act_type}"
        elif config.group_size not in (32, 64, 128):
            obstacle = "linear takes groups of 32, 64 or 128"
        elif config.partition_weight_shape[0] % config.group_size:
            obstacle = "tensor parallelism cuts their groups"
        return _verdict("integer", obstacle)

    def _weight(self, layer: torch.nn.Module) -> Weight:
        values, scales, zeros = self._get_weight_params(layer)
        return Weight(values, scales, format="int4", zero_points=zeros)

    def process_weights_after_loading(self, layer: torch.nn.Module) -> None:
        def by_rows(parameter: torch.Tensor, **packing: int) -> torch.Tensor:
            """GPTQ and AWQ store the transposes."""
            permute_param_layout_(parameter, input_dim=1, output_dim=0, **packing)
            return parameter.data.contiguous()

        if not self.config.zero_points:
            self._retire_unused_zp(layer)
        self._transform_param(layer, self.w_q_name, functools.partial(by_rows, packed_dim=1))
        self._transform_param(layer, self.w_s_name, by_rows)
        self._transform_param(layer, self.w_zp_name, functools.partial(by_rows, packed_dim=0))
        super().process_weights_after_loading(layer)


class GemmcMxfp4Linear(_Linear, MxFp4LinearKernel):
    @classmethod
    def can_implement(cls, config: object) -> _Verdict:
        return _verdict("MXFP4")

    def _weight(self, layer: torch.nn.Module) -> Weight:
        return Weight(layer.weight, layer.weight_scale, format="mxfp4")


class GemmcNvfp4Linear(_Linear, NvFp4LinearKernel):
    @classmethod
    def can_implement(cls, config: object) -> _Verdict:
        return _verdict("NVFP4")

    def _weight(self, layer: torch.nn.Module) -> Weight:
        factor = layer.weight_global_scale
        return Weight(layer.weight, layer.weight_scale, format="nvfp4", global_scale=factor)


class GemmcFourBitExperts(GemmcExperts):
    KIND = "4-bit"

    @staticmethod
    def _supports_quant_scheme(weight_key: object, activation_key: object) -> bool:
        """`adopt_experts` offers it only what it takes."""
        return True

    @staticmethod
    def _supports_batch_invariance() -> bool:
        return False

    @staticmethod
    def _supports_activation(activation: MoEActivation) -> bool:
        return activation == MoEActivation.SWIGLUOAI or GemmcExperts._supports_activation(
            activation
        )

    def _weights(self, w13: torch.Tensor, w2: torch.Tensor) -> tuple[Any, ...]:
        stack = functools.partial(Weight, format=self.weight_quant_dtype)
        first = stack(w13, self.w1_scale, zero_points=self.w1_zp, global_scale=self.g1_alphas)
        second = stack(w2, self.w2_scale, zero_points=self.w2_zp, global_scale=self.g2_alphas)
        return first, None, second


def _biases(layer: Any) -> dict[str, torch.Tensor | None]:
    return {"w1_bias": getattr(layer, "w13_bias", None), "w2_bias": getattr(layer, "w2_bias", None)}


def _name_weights(layer: Any) -> None:
    """vLLM's kernels get `w13_weight` and `w2_weight`, which compressed-tensors calls otherwise."""
    if hasattr(layer, "w13_weight_packed"):
        layer.w13_weight, layer.w2_weight = layer.w13_weight_packed, layer.w2_weight_packed


def _describe_nvfp4(method: Any, layer: Any) -> FusedMoEQuantConfig:
    if isinstance(method, ModelOptNvFp4FusedMoE):
        factors = layer.w13_weight_scale_2, layer.w2_weight_scale_2
    else:
        factors = 1 / layer.w13_weight_global_scale, 1 / layer.w2_weight_global_scale
    return nvfp4_w4a16_moe_quant_config(*factors, layer.w13_weight_scale, layer.w2_weight_scale)


def _describe_mxfp4(method: Any, layer: Any) -> FusedMoEQuantConfig:
    scales = layer.w13_weight_scale, layer.w2_weight_scale
    if isinstance(method, GptOssMxfp4MoEMethod):
        gating = {"gemm1_alpha": 1.702, "gemm1_beta": 1.0, "gemm1_clamp_limit": 7.0}
        return mxfp4_w4a16_moe_quant_config(*scales, **_biases(layer), **gating)
    return mxfp4_w4a16_moe_quant_config(*scales, **_biases(layer))


def _describe_int4(method: Any, layer: Any) -> FusedMoEQuantConfig:
    zeros = (getattr(layer, f"{stack}_weight_zero_point", None) for stack in ("w13", "w2"))
    return int4_w4a16_moe_quant_config(
        *(layer.w13_weight_scale, layer.w2_weight_scale, *zeros),
        **_biases(layer),
        block_shape=[0, method.group_size],
    )


def _is_offered(method: Any) -> bool:
    if is_requantization_source() or method.moe.moe_backend != "auto":
        return False
    if isinstance(method, wna16.CompressedTensorsWNA16MoEMethod) and (
        method.num_bits != 4 or method.group_size not in (32, 64, 128)
    ):
        _serving.report("vLLM", "integer experts", "moe takes 4 bits in groups of 32, 64 or 128")
        return False
    verdict, _ = GemmcFourBitExperts.is_supported_config(
        GemmcFourBitExperts, method.moe, None, None, method.moe.activation_format
    )
    return verdict


def _adopt(kind: Any, describe: Callable[[Any, Any], FusedMoEQuantConfig]) -> None:
    """Lets a quantisation method, but none derived from it, use gemmc's experts."""
    own_init, own_process = kind.__init__, kind.process_weights_after_loading

    @functools.wraps(own_init)
    def init(method: Any, *arguments: Any, **keywords: Any) -> None:
        own_init(method, *arguments, **keywords)
        if type(method) is kind and _is_offered(method):
            # With no backend of its own, vLLM pads the weights least.
            method.experts_cls, method.mxfp4_backend = GemmcFourBitExperts, Mxfp4MoeBackend.NONE

    @functools.wraps(own_process)
    def process(method: Any, layer: Any) -> None:
        if method.experts_cls is not GemmcFourBitExperts:
            own_process(method, layer)
            return
        _name_weights(layer)
        method.moe_quant_config = describe(method, layer)
        method.moe_kernel = make_moe_kernel(
            method.moe_quant_config, method.moe, method.experts_cls, layer._expert_routing_tables()
        )
        method.moe_kernel.fused_experts.process_weights_after_loading(layer)

    kind.__init__, kind.process_weights_after_loading = init, process


@functools.cache
def adopt_experts() -> None:
    """vLLM lets a plugin offer experts only in FP8, so these are reached by wrapping methods."""
    _adopt(GptOssMxfp4MoEMethod, _describe_mxfp4)
    _adopt(Mxfp4MoEMethod, _describe_mxfp4)
    _adopt(packed_mxfp4.CompressedTensorsW4A4Mxfp4MoEMethod, _describe_mxfp4)
    _adopt(packed_nvfp4.CompressedTensorsW4A4Nvfp4MoEMethod, _describe_nvfp4)
    _adopt(ModelOptNvFp4FusedMoE, _describe_nvfp4)
    _adopt(wna16.CompressedTensorsWNA16MoEMethod, _describe_int4)

"""vLLM's FP8 linear layers, by `scaled_mm`. vLLM quantises the activations."""

# vLLM is opaque to the type checker.
# mypy: disable-error-code="misc"

from __future__ import annotations

from typing import Any

import torch
from vllm import envs
from vllm.config import VllmConfig, get_current_vllm_config_or_none
from vllm.model_executor.kernels import linear
from vllm.model_executor.kernels.linear.scaled_mm.BlockScaledMMLinearKernel import (
    Fp8BlockScaledMMLinearKernel,
)
from vllm.model_executor.kernels.linear.scaled_mm.ScaledMMLinearKernel import (
    FP8ScaledMMLinearKernel,
    FP8ScaledMMLinearLayerConfig,
)
from vllm.model_executor.layers.quantization.input_quant_fp8 import QuantFP8
from vllm.model_executor.layers.quantization.utils.quant_utils import (
    QuantKey,
    kFp8DynamicTokenSym,
    kFp8StaticTensorSym,
)
from vllm.platforms import PlatformEnum

from ... import ops
from . import _serving

_Verdict = tuple[bool, str | None]


_config: VllmConfig | None = None


def vllm_config() -> VllmConfig:
    """That of the model being loaded. None is current when its weights are loaded again."""
    global _config
    _config = get_current_vllm_config_or_none() or _config or VllmConfig()
    return _config


def rounds_scales() -> bool:
    """Whether the model was trained with activations' scales that are powers of two."""
    model = vllm_config().model_config
    settings = getattr(getattr(model, "hf_config", None), "quantization_config", None)
    return isinstance(settings, dict) and settings.get("scale_fmt") == "ue8m0"


def _verdict(layers: str, config: FP8ScaledMMLinearLayerConfig, obstacle: str | None) -> _Verdict:
    if config.weight_shape[1] % 16:
        obstacle = f"TMA cannot carry rows of {config.weight_shape[1]} bytes"
    obstacle = _serving.device_obstacle() or obstacle
    _serving.report("vLLM", layers, obstacle)
    return obstacle is None, obstacle


class _Precompiled:
    config: FP8ScaledMMLinearLayerConfig
    apply_weights: Any

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self._most_tokens = vllm_config().scheduler_config.max_num_batched_tokens

    @classmethod
    def is_supported(cls, compute_capability: int | None = None) -> _Verdict:
        """`can_implement` looks at the device, so that the log has one line for each verdict."""
        return True, None

    def _precompile(self, layer: torch.nn.Module, *kind: object) -> None:
        config, most = self.config, self._most_tokens
        x = layer.weight.new_empty(most, config.weight_shape[1], dtype=config.input_dtype)
        biases = {None, getattr(layer, "bias", None)}
        for bias in biases:
            _serving.precompile(
                (repr(config), layer.weight, bias, *kind),
                most,
                lambda count, bias=bias: self.apply_weights(layer, x[:count], bias),
            )


class GemmcBlockLinear(_Precompiled, Fp8BlockScaledMMLinearKernel):
    """Weights with a scale for each block."""

    def __init__(self, config: FP8ScaledMMLinearLayerConfig) -> None:
        super().__init__(config)
        self._block = tuple(self.weight_group_shape)
        self._is_invariant = bool(envs.VLLM_BATCH_INVARIANT)
        self.quant_fp8 = QuantFP8(
            static=False,
            group_shape=config.activation_quant_key.scale.group_shape,
            column_major_scales=True,
            tma_aligned_scales=True,
            use_ue8m0=rounds_scales(),
        )

    @classmethod
    def can_implement(cls, config: FP8ScaledMMLinearLayerConfig) -> _Verdict:
        rows, depth = config.weight_quant_key.scale.group_shape
        scales, obstacle = config.activation_quant_key.scale, None
        if rows not in (1, 32, 64, 128) or depth not in (32, 64, 128):
            obstacle = "scaled_mm has no such blocks"
        elif scales.static or tuple(scales.group_shape) != (1, depth):
            obstacle = f"their activations do not have a dynamic scale for each {depth} values"
        return _verdict(f"FP8 linear layers with blocks of {rows} x {depth}", config, obstacle)

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True

    def process_weights_after_loading(self, layer: torch.nn.Module) -> None:
        if getattr(layer, "is_bmm", False):
            # The model multiplies these weights itself, in the form that vLLM's kernel gives them.
            _serving.report("vLLM", "batched FP8 projections", "the model calls DeepGEMM for them")
            others = linear._POSSIBLE_FP8_BLOCK_KERNELS[PlatformEnum.CUDA].copy()
            others.remove(type(self))
            own = linear.choose_scaled_mm_linear_kernel(
                self.config, {PlatformEnum.CUDA: others}, quantization="fp8_block_w8a8"
            )
            own(self.config).process_weights_after_loading(layer)
            return
        super().process_weights_after_loading(layer)
        self._precompile(layer, self._get_layer_params(layer).block_scale, self._is_invariant)

    def apply_block_scaled_mm(
        self, A: torch.Tensor, B: torch.Tensor, As: torch.Tensor, Bs: torch.Tensor
    ) -> torch.Tensor:
        return ops.scaled_mm(
            *(A, As, B, Bs),
            block=self._block,
            out_dtype=self.config.out_dtype,
            constant_weights=True,
            batch_invariant=self._is_invariant,
        )


class GemmcChannelLinear(_Precompiled, FP8ScaledMMLinearKernel):
    """Weights with a scale for each output channel, or one in all."""

    @classmethod
    def can_implement(cls, config: FP8ScaledMMLinearLayerConfig) -> _Verdict:
        obstacle = None
        if envs.VLLM_BATCH_INVARIANT:
            obstacle = "in batch-invariant mode, vLLM trusts only its own with these"
        return _verdict("FP8 linear layers scaled by channel or tensor", config, obstacle)

    def input_quant_key(self) -> QuantKey | None:
        """Lets the layer before quantise for this one."""
        key = self.config.activation_quant_key
        return key if key in (kFp8StaticTensorSym, kFp8DynamicTokenSym) else None

    def process_weights_after_loading(self, layer: torch.nn.Module) -> None:
        self._precompile(layer, *self._get_layer_params(layer))

    def apply_scaled_mm(
        self,
        *,
        A: torch.Tensor,
        B: torch.Tensor,
        out_dtype: torch.dtype,
        As: torch.Tensor,
        Bs: torch.Tensor,
        bias: torch.Tensor | None,
        output_shape: list[int],
    ) -> torch.Tensor:
        result = ops.scaled_mm(
            *(A, As.reshape(-1, 1), B.T, Bs.reshape(-1, 1)),
            block=(None if Bs.numel() == 1 else 1, None),
            bias=bias,
            # As in the CUTLASS kernel that it replaces.
            fast_accum=True,
            out_dtype=out_dtype,
            constant_weights=True,
        )
        return result.view(*output_shape)

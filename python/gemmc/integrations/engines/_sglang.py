"""Hooks that move SGLang's layers onto gemmc as each one's weights finish loading."""

from __future__ import annotations

import torch
from sglang.srt.layers.linear import LinearBase
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.plugins.hook_registry import HookRegistry, HookType

from . import _sglang_fp4, _sglang_fp8, _sglang_int4
from ._sglang_layers import is_reported, serves


def register() -> None:
    for formats in (_sglang_fp8, _sglang_fp4, _sglang_int4):
        formats.register()
    name = "sglang.srt.model_loader.loader.DefaultModelLoader.postprocess_weights"
    HookRegistry.register(name, _report_the_rest, HookType.AFTER)


def _report_the_rest(_: None, model: torch.nn.Module, target_device: object) -> None:
    """Gives a line in the log to the quantised layers that no hook has met."""
    for layer in model.modules():
        if isinstance(layer, LinearBase | FusedMoE) and not is_reported(layer):
            method = type(getattr(layer, "scheme", None) or layer.quant_method).__name__
            if not method.startswith("Unquantized"):
                serves(layer, f"layers of {method}", "the plugin has no hook for them")

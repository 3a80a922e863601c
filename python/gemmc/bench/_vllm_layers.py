"""Builds vLLM's expert layers on one rank, outside an engine, round the benchmark's weights."""

from __future__ import annotations

import functools
import importlib
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from unittest import mock

import torch
from vllm import distributed
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.fused_moe.layer import FusedMoEFactory
from vllm.model_executor.layers.quantization.fp8 import Fp8Config
from vllm.v1.worker.workspace import init_workspace_manager

from ..integrations.engines import _vllm
from ._moe import TOP, Layer

# The package has a function of the same name as this module.
_triton_experts = importlib.import_module("vllm.model_executor.layers.fused_moe.fused_moe")


@functools.cache
def _start(device: torch.device) -> None:
    _vllm.register()
    # One rank talks to nobody.
    os.environ.update(GLOO_SOCKET_IFNAME="lo", VLLM_HOST_IP="127.0.0.1")
    # Where it finds DeepGEMM, vLLM would round activations' scales, which the reference does not.
    os.environ["VLLM_USE_DEEP_GEMM_E8M0"] = "0"
    with tempfile.TemporaryDirectory() as folder, set_current_vllm_config(VllmConfig()):
        distributed.init_distributed_environment(1, 0, Path(folder, "store").as_uri(), 0, "gloo")
        distributed.initialize_model_parallel(1, backend="gloo")
    init_workspace_manager(device)


class ExpertLayers:
    """One layer for each of the two copies of the weights that `sets` take turns with."""

    def __init__(self, backend: str, sets: Sequence[Layer]) -> None:
        _start(sets[0].x.device)
        self._config = VllmConfig()
        self._config.kernel_config.moe_backend = backend
        # The plugin would build kernels for every count of tokens up to this.
        self._config.scheduler_config.max_num_batched_tokens = 1
        self._layers = [self._load(f"layer{index}", each) for index, each in enumerate(sets[:2])]
        self._inputs = [(each.x, _router_logits(each)) for each in sets]

    def _load(self, name: str, stored: Layer) -> torch.nn.Module:
        experts, hidden, width = stored.w2.shape
        with set_current_vllm_config(self._config), stored.x.device:
            layer: torch.nn.Module = FusedMoEFactory(
                *(experts, TOP, hidden, width),
                params_dtype=stored.x.dtype,
                quant_config=Fp8Config(weight_block_size=[128, 128]),
                prefix=name,
            )
            routed = layer.routed_experts
            routed.w13_weight.data, routed.w13_weight_scale_inv.data = stored.w13, stored.w13_scale
            routed.w2_weight.data, routed.w2_weight_scale_inv.data = stored.w2, stored.w2_scale
            routed.quant_method.process_weights_after_loading(routed)
        return layer

    def call(self, index: int) -> None:
        index %= len(self._inputs)
        x, logits = self._inputs[index]
        with torch.no_grad(), set_forward_context(None, self._config, num_tokens=len(x)):
            result = self._layers[index % 2](x, logits)
        if index == 0:
            self._first_result: torch.Tensor = result

    def call_as_on_h200(self, index: int) -> None:
        with (
            mock.patch.object(_triton_experts, "get_device_name_as_file_name", lambda: "H200"),
            # Its cache knows nothing of the device.
            mock.patch.object(_triton_experts, "get_moe_configs", _h200_configs),
        ):
            self.call(index)

    def first_result(self) -> torch.Tensor:
        return self._first_result


_h200_configs = functools.cache(_triton_experts.get_moe_configs.__wrapped__)


def _router_logits(layer: Layer) -> torch.Tensor:
    """Those from which vLLM's router gets the layer's ids and weights."""
    logits = layer.weights.new_full((len(layer.x), len(layer.w2)), -30.0)
    return logits.scatter_(1, layer.ids.long(), layer.weights.log())

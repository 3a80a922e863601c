"""Runs vLLM's own layers through the plugin, on two ranks: `in_vllm.py STORE`."""

# The engine is imported only once what it lacks has been mocked.
# ruff: noqa: E402

import os
import types
from contextlib import contextmanager
from unittest import mock

import engine_support as support
import torch
from engine_support import EXPERTS, FEW, FP8, HIDDEN, TOKENS, TOP, WIDTH, assert_near, draw, serving

import gemmc as g

support.hollow_out(
    "aiohttp cbor2 cpuinfo einops llguidance prometheus_client pybase64 requests urllib3 uvloop "
    "xgrammar vllm._C vllm._C_stable_libtorch vllm._moe_C_stable_libtorch "
    "vllm.third_party.triton_kernels vllm.vllm_flash_attn"
)

import vllm.platforms
from vllm.platforms.interface import DeviceCapability, Platform, PlatformEnum


class Hopper(Platform):
    """It chooses kernels as an H100 does, and keeps its tensors on the CPU."""

    _enum = PlatformEnum.CUDA
    device_name = device_type = "cpu"
    dispatch_key = "CPU"
    simple_compile_backend = "eager"

    @classmethod
    def get_device_capability(cls, device_id=0):
        return DeviceCapability(9, 0)

    @classmethod
    def get_device_name(cls, device_id=0):
        return "NVIDIA H100 80GB HBM3"

    @classmethod
    def num_compute_units(cls, device_id=0):
        return 132


vllm.platforms.current_platform = Hopper()
for question in (
    "cutlass_scaled_mm_supports_fp8",
    "cutlass_scaled_mm_supports_block_fp8",
    "cutlass_group_gemm_supported",
):
    setattr(torch.ops._C, question, lambda capability: True)
torch.accelerator.empty_cache = lambda: None
torch.ops._C.static_scaled_fp8_quant = lambda out, x, scale, _: out.copy_(x / scale)

from vllm import distributed, envs, plugins
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers import linear
from vllm.model_executor.layers.fused_moe.layer import FusedMoEFactory
from vllm.model_executor.layers.quantization.auto_awq import AutoAWQConfig
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors import (
    CompressedTensorsConfig,
)
from vllm.model_executor.layers.quantization.fp8 import Fp8Config
from vllm.model_executor.layers.quantization.modelopt import ModelOptNvFp4Config
from vllm.model_executor.layers.quantization.mxfp4 import GptOssMxfp4Config, Mxfp4Config
from vllm.utils import deep_gemm
from vllm.v1.worker.workspace import init_workspace_manager

BLOCKS = Fp8Config(weight_block_size=[128, 128])


@contextmanager
def loading(expert_parallel=False, tokens=TOKENS):
    config = VllmConfig()
    config.scheduler_config.max_num_batched_tokens = tokens
    config.parallel_config.enable_expert_parallel = expert_parallel
    # vLLM's quantisers then run as PyTorch code.
    config.compilation_config.custom_ops = ["none"]
    hub = types.SimpleNamespace(model_type="test")
    config.model_config = mock.Mock(dtype=torch.bfloat16, hf_config=hub, hf_text_config=hub)
    with set_current_vllm_config(config):
        yield config


def load_linear(kind, quantization, tensors, tokens=TOKENS, **options):
    with loading(tokens=tokens):
        layer = kind(256, 256, quant_config=quantization, return_bias=False, **options)
        for name, stored in tensors.items():
            parameter = getattr(layer, name)
            parameter.weight_loader(parameter, stored)
        layer.quant_method.process_weights_after_loading(layer)
    return layer


def check_block_linears():
    values, scales, weight = support.draw_weight(256, 256)
    bias = draw(256).bfloat16()
    tensors = {"weight": values, "weight_scale_inv": scales, "bias": bias}
    whole = load_linear(linear.ReplicatedLinear, BLOCKS, tensors)
    columns = load_linear(linear.ColumnParallelLinear, BLOCKS, tensors, gather_output=True)
    rows = load_linear(linear.RowParallelLinear, BLOCKS, tensors, input_is_parallel=False)
    assert "gemmc: FP8 linear layers with blocks of 128 x 128 run on gemmc" in log.lines
    with serving():
        for count in (1, 7, TOKENS):
            x = draw(count, 256).bfloat16()
            assert_near(whole(x), x.float() @ weight.T + bias, 0.05)
            assert_near(columns(x), whole(x), 0.01)
            assert_near(rows(x), whole(x), 0.01)
        compiled = torch.compile(whole, backend="aot_eager", fullgraph=True, dynamic=True)
        assert torch.equal(compiled(x), whole(x))
        with torch.compiler.set_stance("fail_on_recompile"):
            assert torch.equal(compiled(x[:5].clone()), whole(x[:5]))


def check_linears_with_one_scale():
    values, scale = draw(256, 256).to(FP8), torch.tensor(0.25)
    tensors = {"weight": values, "weight_scale": scale, "input_scale": torch.tensor(0.02)}
    static = Fp8Config(activation_scheme="static")
    layer = load_linear(
        linear.ColumnParallelLinear, static, tensors, bias=False, gather_output=True
    )
    assert "gemmc: FP8 linear layers scaled by channel or tensor run on gemmc" in log.lines
    with serving():
        for count in (1, 9):
            x = draw(count, 256).bfloat16()
            assert_near(layer(x), x.float() @ values.float().T * scale, 0.05)


def load_experts(expert_parallel=False, stored=None, quantization=BLOCKS, tokens=TOKENS, **options):
    def route(hidden_states, gating_output, topk, renormalize):
        return support.route(gating_output)[::-1]

    with loading(expert_parallel, tokens) as config:
        sizes = EXPERTS, TOP, HIDDEN, WIDTH
        layer = FusedMoEFactory(
            *sizes,
            quant_config=quantization,
            prefix="experts",
            custom_routing_function=route,
            **options,
        )
        (stored or experts).load_into(layer.routed_experts)
        layer.routed_experts.quant_method.process_weights_after_loading(layer.routed_experts)

    def run(x, logits):
        with serving(), set_forward_context(None, config, num_tokens=len(x)):
            return layer(x.clone(), logits)

    return run


def check_experts():
    whole, by_width, by_expert = load_experts(tp_size=1), load_experts(), load_experts(True)
    assert {f"gemmc: FP8 experts of 256 x {f} run on gemmc" for f in (128, 256)} <= {*log.lines}
    for count in (1, 5, TOKENS):
        x, logits = draw(count, HIDDEN).bfloat16(), draw(count, EXPERTS, seed=1)
        one = whole(x, logits)
        assert_near(one, experts(x, *support.route(logits)), 0.09)
        assert_near(by_width(x, logits), one, 0.01)
        assert_near(by_expert(x, logits), one, 0.01)


def check_four_bit_linears():
    awq = AutoAWQConfig.from_config({"bits": 4, "group_size": 32, "zero_point": True})
    cases = [
        ("integer", awq, *support.awq(256, 256)),
        (
            "integer",
            CompressedTensorsConfig.from_config(dict(support.INT4)),
            *support.int4(256, 256),
        ),
    ]
    for name in ("MXFP4", "NVFP4"):
        config, stored = support.compressed_fp4(name)
        tensors, weight = stored(256, 256)
        if name == "NVFP4":
            # vLLM lets a plugin take these only if the checkpoint would quantise activations too.
            settings = config["config_groups"]["all"]
            settings["input_activations"] = settings["weights"] | {"dynamic": "local"}
            tensors["input_global_scale"] = tensors["weight_global_scale"]
        cases.append((name, CompressedTensorsConfig.from_config(config), tensors, weight))
    x = draw(FEW, 256).bfloat16()
    for name, config, tensors, weight in cases:
        options = {"bias": False, "input_is_parallel": False, "prefix": "projection"}
        layer = load_linear(linear.RowParallelLinear, config, tensors, FEW, **options)
        assert f"gemmc: {name} linear layers run on gemmc" in log.lines
        with serving():
            assert_near(layer(x), x.float() @ weight.T, 0.01)
            apply = torch.compile(layer.quant_method.apply, backend="aot_eager", fullgraph=True)
            assert torch.equal(
                apply(layer, x[:, :128]), layer.quant_method.apply(layer, x[:, :128])
            )


def check_four_bit_experts(rank):
    x, logits = draw(FEW, HIDDEN).bfloat16(), draw(FEW, EXPERTS, seed=1)
    stored = support.Experts(support.int4)
    layer = load_experts(
        False, stored, CompressedTensorsConfig.from_config(dict(support.INT4)), FEW
    )
    assert_near(layer(x, logits), stored(x, *support.route(logits)), 0.02)
    # Each rank tries one of the two kinds of MXFP4, by itself.
    if rank == 0:
        stored, gating = support.Experts(support.fp4), {}
        layer = load_experts(False, stored, Mxfp4Config(), FEW, tp_size=1)
    else:
        stored, gating = (
            support.GptOssExperts(support.fp4),
            {"limit": 7.0, "alpha": 1.702, "beta": 1},
        )
        options = {"tp_size": 1, "activation": "swigluoai", "has_bias": True}
        layer = load_experts(False, stored, GptOssMxfp4Config(), FEW, **options)
    assert_near(layer(x, logits), stored(x, *support.route(logits), **gating), 0.02)
    assert {f"gemmc: 4-bit experts of 256 x {f} run on gemmc" for f in (128, 256)} <= {*log.lines}


def check_nvfp4_and_packed_experts(rank):
    """Each rank tries some by itself. Those of one format share their kernels."""
    x, logits = draw(FEW, HIDDEN).bfloat16(), draw(FEW, EXPERTS, seed=1)
    config, format = support.compressed_fp4(("MXFP4", "NVFP4")[rank])
    cases = [(CompressedTensorsConfig.from_config(config), format)]
    if rank == 1:
        modelopt = ModelOptNvFp4Config(is_checkpoint_nvfp4_serialized=True, exclude_modules=[])
        cases.append((modelopt, support.modelopt_nvfp4))
    for quantization, format in cases:
        stored = support.Experts(format)
        layer = load_experts(False, stored, quantization, FEW, tp_size=1)
        assert_near(layer(x, logits), stored(x, *support.route(logits)), 0.02)


def check_batch_invariance():
    with mock.patch.dict(os.environ, VLLM_BATCH_INVARIANT="1"):
        layer = load_experts(tp_size=1, swiglu_limit=1.0)
    x, logits = draw(TOKENS, HIDDEN).bfloat16(), draw(TOKENS, EXPERTS, seed=1)
    with mock.patch.object(g.ops, "moe", wraps=g.ops.moe) as moe:
        many = layer(x, logits)
    assert moe.call_args.kwargs["batch_invariant"]
    assert_near(many, experts(x, *support.route(logits), limit=1.0), 0.09)
    assert torch.equal(layer(x[:1], logits[:1]), many[:1])


def check_other_layers_keep_vllms_kernels():
    with loading():
        layer = FusedMoEFactory(EXPERTS, TOP, HIDDEN, WIDTH, quant_config=BLOCKS, activation="gelu")
    assert layer.routed_experts.quant_method.experts_cls.__module__.startswith("vllm.")
    assert "keep vLLM's kernel" in log.lines[-1] and "GELU" in log.lines[-1]
    with loading():
        layer = linear.ReplicatedLinear(128, 384, quant_config=BLOCKS)
        layer.is_bmm = True
        with serving():
            layer.quant_method.process_weights_after_loading(layer)
    assert "batched FP8 projections keep vLLM's kernel" in log.lines[-1]


def check_the_drop_in():
    support.check_deep_gemm_products(
        deep_gemm.fp8_gemm_nt,
        deep_gemm.m_grouped_fp8_gemm_nt_contiguous,
        deep_gemm.fp8_m_grouped_gemm_nt_masked,
    )
    q, k, weights = draw(2, 32, 128).to(FP8), draw(64, 128, seed=1).to(FP8), draw(2, 32).float()
    expected = torch.einsum("th,ths->ts", weights, (q.float() @ k.float().T).relu())
    starts, ends, scales = torch.tensor([3, 0]).int(), torch.tensor([19, 16]).int(), torch.ones(64)
    logits = deep_gemm.fp8_fp4_mqa_logits((q, None), (k, scales.float()), weights, starts, ends, 16)
    assert_near(logits, torch.stack([expected[0, 3:19], expected[1, :16]]), 0.01)
    page = torch.cat([k.view(torch.uint8).flatten(), scales.float().view(torch.uint8)])
    lengths, table = torch.full((2, 1), 64).int(), torch.zeros(2, 1).int()
    metadata = deep_gemm.get_paged_mqa_logits_metadata(lengths, 64, 132)
    paged = (q[:, None], None), page.view(1, 64, 1, 132), weights, lengths, table, metadata, 64
    assert_near(deep_gemm.fp8_fp4_paged_mqa_logits(*paged), expected, 0.01)


def main(rank, store):
    with loading(), mock.patch.object(Hopper, "is_cuda_alike", return_value=False):
        distributed.init_distributed_environment(2, rank, store, rank, "gloo")
        distributed.initialize_model_parallel(2, backend="gloo")
    init_workspace_manager(torch.device("cpu"))
    torch.set_default_dtype(torch.bfloat16)
    with g.emulate(sms=2):
        check_block_linears()
        check_linears_with_one_scale()
        check_experts()
        check_four_bit_linears()
        check_four_bit_experts(rank)
        check_nvfp4_and_packed_experts(rank)
        check_other_layers_keep_vllms_kernels()
        # These need no second rank.
        (check_batch_invariance, check_the_drop_in)[rank]()
    torch.distributed.barrier()


log, experts = support.Log("vllm"), support.Experts(support.fp8)
key_of_graphs = envs.compile_factors()
plugins.load_general_plugins()
assert envs.compile_factors() != key_of_graphs
support.on_two_ranks(main)

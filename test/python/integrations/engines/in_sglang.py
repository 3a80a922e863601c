"""Runs SGLang's own layers through the plugin, on two ranks: `in_sglang.py STORE`."""

# The engine is imported only once what it lacks has been mocked.
# ruff: noqa: E402

import sys
import types
from contextlib import contextmanager
from unittest import mock

import engine_support as support
import torch
from engine_support import EXPERTS, FEW, FP8, HIDDEN, TOKENS, TOP, WIDTH, assert_near, draw, serving

import gemmc as g

support.hollow_out(
    "aiohttp einops gguf meteorjson orjson prometheus_client pybase64 requests sentencepiece "
    "torchvision triton tvm_ffi urllib3 blake3 dill fastapi jsonschema partial_json_parser "
    "referencing uvicorn sglang.srt.entrypoints.openai"
)
# SGLang would borrow its kernels.
sys.modules["vllm"] = None

from sglang.srt import plugins, runtime_context
from sglang.srt.distributed import parallel_state
from sglang.srt.layers import linear
from sglang.srt.layers.deep_gemm_wrapper import entrypoint
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.moe.topk import StandardTopKOutput
from sglang.srt.layers.moe.utils import initialize_moe_config
from sglang.srt.layers.quantization import fp4_utils, marlin_utils, mxfp4, mxfp4_marlin_moe
from sglang.srt.layers.quantization.awq import AWQMarlinConfig
from sglang.srt.layers.quantization.compressed_tensors.compressed_tensors import (
    CompressedTensorsConfig,
)
from sglang.srt.layers.quantization.fp8 import Fp8Config
from sglang.srt.layers.quantization.gptq import GPTQMarlinConfig
from sglang.srt.layers.quantization.modelopt_quant import ModelOptFp4Config
from sglang.srt.layers.quantization.w8a8_int8 import W8A8Int8Config
from sglang.srt.model_loader.loader import DefaultModelLoader
from sglang.srt.server_args import ServerArgs

from gemmc.integrations.engines import _sglang_layers

BLOCKS = Fp8Config(is_checkpoint_fp8_serialized=True, weight_block_size=[128, 128])
HOPPER = mock.Mock(is_sm90=True, is_sm100=False)


def configure(rank, store, **options):
    """Two ranks, as a scheduler has them before it loads the model."""
    parallel_state.destroy_model_parallel()
    arguments = ServerArgs(model_path="dummy", tp_size=2, chunked_prefill_size=TOKENS, **options)
    runtime_context.publish(arguments, role="scheduler", ranks=runtime_context.SpawnRanks(rank))
    initialize_moe_config()
    parallel_state.init_distributed_environment(2, rank, store, rank, "gloo")
    parallel_state.initialize_model_parallel("gloo")


def load_linear(kind, quantization, tensors, **options):
    layer = kind(256, 256, quant_config=quantization, **options)
    for name, stored in tensors.items():
        parameter = getattr(layer, name)
        parameter.weight_loader(parameter, stored)
    layer.quant_method.process_weights_after_loading(layer)
    return lambda x: layer(x)[0]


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
        # A fused norm quantises for the layer, with scales of its own layout.
        quantized, x_scales = g.ops.quantize(x)
        assert torch.equal(whole((quantized, x_scales.contiguous())), whole(x))
        compiled = torch.compile(whole, backend="aot_eager", fullgraph=True, dynamic=True)
        assert torch.equal(compiled(x), whole(x))


def check_linears_with_one_scale():
    values, scale = draw(256, 256).to(FP8), torch.tensor([0.25], dtype=torch.float32)
    tensors = {"weight": values, "weight_scale": scale}
    dynamic = Fp8Config(is_checkpoint_fp8_serialized=True)
    # SGLang then gives each channel the scale, as it does on an H100.
    with (
        mock.patch("sglang.srt.layers.quantization.fp8.cutlass_fp8_supported"),
        mock.patch("sglang.srt.layers.quantization.fp8.get_device_capability", return_value=(9, 0)),
    ):
        layer = load_linear(linear.ReplicatedLinear, dynamic, tensors, bias=False)
    assert "gemmc: FP8 linear layers scaled by channel or tensor run on gemmc" in log.lines
    with serving():
        for count in (1, 9):
            x = draw(count, 256).bfloat16()
            assert_near(layer(x), x.float() @ values.float().T * scale, 0.05)


def load_experts(**options):
    sizes = EXPERTS, HIDDEN, WIDTH
    layer = FusedMoE(*sizes, 0, TOP, reduce_results=True, quant_config=BLOCKS, **options)
    experts.load_into(layer)
    layer.quant_method.process_weights_after_loading(layer)

    def run(x, logits, compiled=False):
        ids, factors = support.route(logits)
        runner = layer.quant_method.runner
        fused = runner.fused_func
        if compiled:
            fused = torch.compile(fused, backend="aot_eager", fullgraph=True)
        with serving(), mock.patch.object(runner, "fused_func", fused):
            return layer(x.clone(), StandardTopKOutput(factors, ids, logits))

    return run


def check_experts(width):
    layer = load_experts(routed_scaling_factor=2.5, inplace=width == WIDTH)
    assert f"gemmc: FP8 experts of 256 x {width} run on gemmc" in log.lines
    gate, up, down = (tensors for tensors, _ in experts.projections.values())
    weights = *(torch.cat([gate[part], up[part]], 1) for part in gate), *down.values()
    for count in (1, 5, TOKENS):
        x, logits = draw(count, HIDDEN).bfloat16(), draw(count, EXPERTS, seed=1)
        one = 2.5 * g.ops.moe(x, *support.route(logits), *weights)
        assert_near(one, 2.5 * experts(x, *support.route(logits)), 0.09)
        assert_near(layer(x, logits), one, 0.01)


@contextmanager
def loading_four_bits():
    with (
        mock.patch.object(_sglang_layers, "max_prefill_buffer_tokens", lambda: FEW),
        mock.patch("torch.cuda.get_device_capability", return_value=(9, 0)),
        # Its list of types is empty without its compiled library.
        mock.patch.object(marlin_utils, "_check_marlin_supported", return_value=(True, None)),
    ):
        yield


def check_four_bit_linears():
    compressed = CompressedTensorsConfig.from_config
    integers = {"bits": 4, "group_size": 32, "zero_point": True, "desc_act": False, "sym": True}
    formats = {
        "integer": (compressed(dict(support.INT4)), support.int4),
        "GPTQ": (GPTQMarlinConfig.from_config(integers), support.gptq),
        "AWQ": (AWQMarlinConfig.from_config(integers), support.awq),
    }
    for name in ("MXFP4", "NVFP4"):
        config, stored = support.compressed_fp4(name)
        formats[name] = compressed(config), stored
    x, options = draw(FEW, 256).bfloat16(), {"bias": False, "input_is_parallel": False}
    for name, (config, stored) in formats.items():
        tensors, weight = stored(256, 256)
        rows = load_linear(linear.RowParallelLinear, config, tensors, prefix="down", **options)
        assert f"gemmc: {name} linear layers run on gemmc" in log.lines
        with serving():
            assert_near(rows(x), x.float() @ weight.T, 0.01)


def check_four_bit_experts(name, config, stored, factor, gating={}, **options):  # noqa: B006
    """`factor` is what the layer itself must apply of a `routed_scaling_factor` of 2."""
    options |= {"reduce_results": True, "prefix": "experts", "routed_scaling_factor": 2.0}
    layer = FusedMoE(EXPERTS, HIDDEN, WIDTH, 0, TOP, quant_config=config, **options)
    stored.load_into(layer)
    layer.quant_method.process_weights_after_loading(layer)
    assert f"gemmc: {name} experts of 256 x 256 run on gemmc" in log.lines
    assert layer.should_fuse_routed_scaling_factor_in_topk == (factor == 1)
    x, logits = draw(FEW, HIDDEN).bfloat16(), draw(FEW, EXPERTS, seed=1)
    ids, factors = support.route(logits)
    with serving():
        result = layer(x, StandardTopKOutput(factors, ids, logits))
    assert_near(result, factor * stored(x, ids, factors, **gating), 0.02)


def check_compressed_experts():
    compressed = CompressedTensorsConfig.from_config
    symmetric = support.compressed_tensors("pack-quantized", type="int", symmetric=True)
    stored = support.Experts(support.symmetric_int4)
    check_four_bit_experts("integer", compressed(symmetric), stored, 2)
    for name, factor in (("MXFP4", 1), ("NVFP4", 2)):
        config, format = support.compressed_fp4(name)
        stored, options = support.Experts(format), {"serves_fused_mxfp4": False}
        check_four_bit_experts(name, compressed(config), stored, factor, **options)


def check_gpt_oss_experts(rank):
    """Under the runner that SGLang picks for that model on Hopper."""

    class OwnShare(support.GptOssExperts):
        def load_into(self, layer):
            whole = {
                name: x.new_zeros(EXPERTS, *x.shape[1:]) for name, x in layer.named_parameters()
            }
            super().load_into(types.SimpleNamespace(**whole))
            for name, x in layer.named_parameters():
                x.copy_(whole[name].chunk(2)[rank])

    gating = {"limit": 7.0, "alpha": 1.702, "beta": 1}
    options = {"gemm1_alpha": 1.702, "gemm1_clamp_limit": 7.0, "with_bias": True}
    config = mxfp4.Mxfp4Config(is_checkpoint_mxfp4_serialized=True)
    with (
        mock.patch.object(mxfp4, "get_platform", lambda: HOPPER),
        # It pads the model's hidden size of 2880 to a multiple of 256, and so here that of 256.
        mock.patch.object(mxfp4, "round_up", lambda size, unit: size * (1 + (unit == 256))),
    ):
        check_four_bit_experts("MXFP4", config, OwnShare(support.fp4), 1, gating, **options)


def check_deepseek_v4_experts():
    def stored(*shape, seed):
        tensors, weight = support.fp4(*shape, seed=seed)
        values, scales = tensors["weight"].view(torch.int8), tensors["weight_scale"]
        return {"weight": values, "weight_scale_inv": scales.view(torch.float8_e8m0fnu)}, weight

    config = Fp8Config(True, weight_block_size=[128, 128], is_fp4_experts=True)
    with mock.patch.object(mxfp4_marlin_moe, "get_platform", lambda: HOPPER):
        check_four_bit_experts("MXFP4", config, support.Experts(stored), 1)


def check_modelopt_layers():
    stored = support.modelopt_nvfp4
    config = ModelOptFp4Config(True, group_size=16, exclude_modules=[], packed_modules_mapping={})
    check_four_bit_experts("NVFP4", config, support.Experts(stored), 2)
    (tensors, weight), x = stored(256, 256), draw(FEW, 256).bfloat16()
    options = {"bias": False, "input_is_parallel": False, "prefix": "down"}
    with mock.patch.object(
        fp4_utils, "FP4_GEMM_RUNNER_BACKEND", fp4_utils.Fp4GemmRunnerBackend.MARLIN
    ):
        rows = load_linear(linear.RowParallelLinear, config, tensors, **options)
        with serving():
            assert_near(rows(x), x.float() @ weight.T, 0.01)


def check_batch_invariance():
    with mock.patch("sglang.srt.layers.quantization.mxfp8_input.is_batch_invariant_mode_enabled"):
        layer = load_experts(swiglu_limit=1.0)
    x, logits = draw(TOKENS, HIDDEN).bfloat16(), draw(TOKENS, EXPERTS, seed=1)
    with mock.patch.object(g.ops, "moe", wraps=g.ops.moe) as moe:
        many = layer(x, logits)
    assert moe.call_args.kwargs["batch_invariant"]
    assert_near(many, experts(x, *support.route(logits), limit=1.0), 0.09)
    assert torch.equal(layer(x[:1], logits[:1]), many[:1])
    assert torch.equal(layer(x[:3], logits[:3], compiled=True), many[:3])


def check_other_layers_keep_sglangs_kernels():
    layer = FusedMoE(EXPERTS, HIDDEN, WIDTH, 0, TOP, quant_config=BLOCKS, activation="gelu")
    own = layer.quant_method.runner.fused_func
    layer.quant_method.process_weights_after_loading(layer)
    assert layer.quant_method.runner.fused_func is own
    assert log.lines[-1].endswith("keep SGLang's kernel: moe does not have their activation")
    unhooked = linear.ReplicatedLinear(64, 64, quant_config=W8A8Int8Config({}))
    model = torch.nn.Sequential(layer, unhooked, linear.ReplicatedLinear(64, 64))
    count = len(log.lines)
    DefaultModelLoader.postprocess_weights(model, torch.device("cpu"))
    (line,) = log.lines[count:]
    assert "W8A8Int8LinearMethod keep SGLang's kernel" in line


def check_the_drop_in():
    import deep_gemm

    # SGLang imports it only where it sees a GPU.
    with (
        mock.patch.object(entrypoint, "deep_gemm", deep_gemm, create=True),
        mock.patch.object(entrypoint, "_ensure_cuda", lambda pair: pair),
        # Its warm-up allocates on a GPU. test_deep_gemm.py makes the same calls.
        mock.patch.object(entrypoint.compile_utils, "_compile_deep_gemm_one_type_all"),
    ):
        support.check_deep_gemm_products(
            entrypoint.gemm_nt_f8f8bf16,
            entrypoint.grouped_gemm_nt_f8f8bf16_contig,
            entrypoint.grouped_gemm_nt_f8f8bf16_masked,
        )


def main(rank, store):
    torch.set_default_dtype(torch.bfloat16)
    configure(rank, store)
    with g.emulate(sms=2):
        check_block_linears()
        check_linears_with_one_scale()
        check_experts(WIDTH // 2)
        check_batch_invariance()
        check_other_layers_keep_sglangs_kernels()
        check_the_drop_in()
        configure(rank, store, ep_size=2)
        with mock.patch(
            "sglang.srt.layers.moe.token_dispatcher.standard.get_device", lambda: "cpu"
        ):
            check_experts(WIDTH)
            with loading_four_bits():
                check_four_bit_linears()
                check_compressed_experts()
                configure(rank, store, ep_size=2, moe_runner_backend="marlin")
                check_gpt_oss_experts(rank)
                check_deepseek_v4_experts()
                check_modelopt_layers()
    torch.distributed.barrier()


log, experts = support.Log("sglang"), support.Experts(support.fp8)
plugins.load_plugins()
support.on_two_ranks(main)

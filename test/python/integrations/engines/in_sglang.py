"""Runs SGLang's own layers through the plugin, on two ranks: `in_sglang.py STORE`."""

# The engine is imported only once what it lacks has been mocked.
# ruff: noqa: E402

import sys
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
from sglang.srt.layers.quantization.compressed_tensors.compressed_tensors import (
    CompressedTensorsConfig,
)
from sglang.srt.layers.quantization.fp8 import Fp8Config
from sglang.srt.server_args import ServerArgs

BLOCKS = Fp8Config(is_checkpoint_fp8_serialized=True, weight_block_size=[128, 128])


def configure(rank, **options):
    """Two ranks, as a scheduler has them before it loads the model."""
    parallel_state.destroy_model_parallel()
    arguments = ServerArgs(model_path="dummy", tp_size=2, chunked_prefill_size=TOKENS, **options)
    runtime_context.publish(arguments, role="scheduler", ranks=runtime_context.SpawnRanks(rank))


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


def check_four_bit_layers():
    config = CompressedTensorsConfig.from_config(dict(support.INT4))
    (tensors, weight), stored = support.int4(256, 256), support.Experts(support.symmetric_int4)
    symmetric = support.compressed_tensors("pack-quantized", type="int", symmetric=True)
    options = {
        "quant_config": CompressedTensorsConfig.from_config(symmetric),
        "prefix": "experts",
        "routed_scaling_factor": 2.0,
    }
    with (
        mock.patch("gemmc.integrations.engines._sglang_fp8.max_prefill_buffer_tokens", lambda: FEW),
        mock.patch("torch.cuda.get_device_capability", return_value=(9, 0)),
    ):
        rows = load_linear(
            linear.RowParallelLinear,
            config,
            tensors,
            bias=False,
            input_is_parallel=False,
            prefix="projection",
        )
        layer = FusedMoE(EXPERTS, HIDDEN, WIDTH, 0, TOP, reduce_results=True, **options)
        stored.load_into(layer)
        layer.quant_method.process_weights_after_loading(layer)
    assert "gemmc: integer linear layers run on gemmc" in log.lines
    x, logits = draw(FEW, HIDDEN).bfloat16(), draw(FEW, EXPERTS, seed=1)
    ids, factors = support.route(logits)
    with serving():
        assert_near(rows(x), x.float() @ weight.T, 0.01)
        result = layer(x, StandardTopKOutput(factors, ids, logits))
    assert_near(result, 2 * stored(x, ids, factors), 0.02)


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
    configure(rank)
    parallel_state.init_distributed_environment(2, rank, store, rank, "gloo")
    parallel_state.initialize_model_parallel("gloo")
    with g.emulate(sms=2):
        check_block_linears()
        check_linears_with_one_scale()
        check_experts(WIDTH // 2)
        check_batch_invariance()
        check_other_layers_keep_sglangs_kernels()
        check_the_drop_in()
        configure(rank, ep_size=2)
        parallel_state.init_distributed_environment(2, rank, store, rank, "gloo")
        parallel_state.initialize_model_parallel("gloo")
        with mock.patch(
            "sglang.srt.layers.moe.token_dispatcher.standard.get_device", lambda: "cpu"
        ):
            check_experts(WIDTH)
            check_four_bit_layers()
    torch.distributed.barrier()


log, experts = support.Log("sglang"), support.Experts(support.fp8)
plugins.load_plugins()
support.on_two_ranks(main)

"""Has a small model with experts generate through vLLM, with gemmc's plugin off and then on.

    python tools/engines/generate_in_vllm.py

It needs a Hopper GPU, vLLM and an installed gemmc. The model is Qwen3-30B-A3B-FP8 with a third of
its layers, a small vocabulary and random weights, so nothing is downloaded. It prints the tokens a
second of both runs and how far their logits are apart, and fails if rounding cannot explain that.
"""

# vLLM is opaque to the type checker.
# mypy: disable-error-code="misc"

from __future__ import annotations

import json
import multiprocessing
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple
from unittest import mock

import torch

if TYPE_CHECKING:
    from vllm import LLM

LAYERS, HIDDEN, HEADS, KV_HEADS, HEAD, EXPERTS, WIDTH, WORDS = 16, 2048, 32, 4, 128, 128, 768, 16384
CONFIG = {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "dtype": "bfloat16",
    "num_hidden_layers": LAYERS,
    "hidden_size": HIDDEN,
    "num_attention_heads": HEADS,
    "num_key_value_heads": KV_HEADS,
    "head_dim": HEAD,
    "num_experts": EXPERTS,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": WIDTH,
    "norm_topk_prob": True,
    "vocab_size": WORDS,
    "quantization_config": {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": [128, 128],
        "modules_to_not_convert": [f"model.layers.{index}.mlp.gate" for index in range(LAYERS)],
    },
}
# Sequences, tokens in each prompt, and tokens generated for each.
LOADS = ((1, 32, 128), (16, 32, 128), (64, 32, 64), (16, 512, 1))
# Of each row's norm. Both runs round activations to FP8, and differently, in every layer.
TOLERANCE = 0.1


class Run(NamedTuple):
    logits: torch.Tensor
    """[steps, sequences, words]"""
    speeds: list[float]


def random_weights(device: torch.device) -> Iterator[tuple[str, torch.Tensor]]:
    """A checkpoint's tensors. Each layer adds about a third of an embedding's norm."""
    random = torch.Generator(device).manual_seed(0)

    def normal(*shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=random, device=device)

    def projections(names: list[str], n: int, k: int) -> Iterator[tuple[str, torch.Tensor]]:
        values = (normal(len(names), n, k) * 64).clamp_(-448, 448).to(torch.float8_e4m3fn)
        scales = (normal(len(names), n // 128, k // 128) / 4).exp() / 64 / k**0.5
        for name, own_values, own_scales in zip(names, values, scales, strict=True):
            yield f"{name}.weight", own_values
            yield f"{name}.weight_scale_inv", own_scales

    yield "model.embed_tokens.weight", normal(WORDS, HIDDEN)
    yield "model.norm.weight", torch.ones(HIDDEN)
    yield "lm_head.weight", normal(WORDS, HIDDEN) / HIDDEN**0.5
    for layer in (f"model.layers.{index}" for index in range(LAYERS)):
        for norm in ("input_layernorm", "post_attention_layernorm"):
            yield f"{layer}.{norm}.weight", torch.ones(HIDDEN)
        for name, heads in (("q", HEADS), ("k", KV_HEADS), ("v", KV_HEADS)):
            yield from projections([f"{layer}.self_attn.{name}_proj"], heads * HEAD, HIDDEN)
        yield from projections([f"{layer}.self_attn.o_proj"], HIDDEN, HEADS * HEAD)
        for norm in ("q_norm", "k_norm"):
            yield f"{layer}.self_attn.{norm}.weight", torch.ones(HEAD)
        # A sharp router, so that a near tie for the eighth expert decides little.
        yield f"{layer}.mlp.gate.weight", normal(EXPERTS, HIDDEN) * 3 / HIDDEN**0.5
        for name, n, k in (("gate", WIDTH, HIDDEN), ("up", WIDTH, HIDDEN), ("down", HIDDEN, WIDTH)):
            names = [f"{layer}.mlp.experts.{index}.{name}_proj" for index in range(EXPERTS)]
            yield from projections(names, n, k)


def start(plugin: bool, **options: object) -> LLM:
    """The engine, in this process. `options` are further arguments of `LLM`."""
    os.environ.update(
        GEMMC_PLUGIN=str(int(plugin)),
        VLLM_ENABLE_V1_MULTIPROCESSING="0",
        VLLM_NO_USAGE_STATS="1",
        DO_NOT_TRACK="1",
        HF_HUB_OFFLINE="1",
        VLLM_HOST_IP="127.0.0.1",
        GLOO_SOCKET_IFNAME="lo",
        NCCL_SOCKET_IFNAME="lo",
    )
    from vllm import LLM
    from vllm.model_executor.model_loader import register_model_loader
    from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader

    @register_model_loader("random")
    class RandomLoader(DummyModelLoader):
        def load_weights(self, model: torch.nn.Module, model_config: object) -> None:
            model.load_weights(random_weights(next(model.parameters()).device))

    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(CONFIG))
        return LLM(
            folder,
            load_format="random",
            skip_tokenizer_init=True,
            max_model_len=1024,
            max_num_seqs=64,
            max_num_batched_tokens=2048,
            enable_prefix_caching=False,
            kv_cache_memory_bytes=1 << 30,
            gpu_memory_utilization=0.15,
            **options,
        )


def generate(engine: LLM, sequences: int, prompt: int, steps: int) -> None:
    from vllm import SamplingParams

    ids = torch.randint(WORDS, (sequences, prompt), generator=torch.Generator().manual_seed(0))
    greedy = SamplingParams(temperature=0, max_tokens=steps, ignore_eos=True, detokenize=False)
    engine.generate([{"prompt_token_ids": row} for row in ids.tolist()], greedy, use_tqdm=False)


def logits_of(engine: LLM, sequences: int = 32, steps: int = 8) -> torch.Tensor:
    """Those of the prompts' last tokens, and of the steps of decoding after them."""
    (model,) = engine.apply_model(lambda model: model)
    compute, seen = model.compute_logits, []

    def watch(*arguments: object) -> torch.Tensor:
        logits: torch.Tensor = compute(*arguments)
        seen.append(logits.float().cpu())
        return logits

    with mock.patch.object(model, "compute_logits", watch):
        generate(engine, sequences, 32, steps)
    return torch.stack(seen[:steps])


def speed(engine: LLM, sequences: int, prompt: int, steps: int) -> float:
    """Tokens a second, in the best of three: those generated, or with one step those read."""
    seconds = []
    for _ in range(3):
        begun = time.perf_counter()
        generate(engine, sequences, prompt, steps)
        seconds.append(time.perf_counter() - begun)
    return sequences * (prompt if steps == 1 else steps) / min(seconds)


def differences(ours: torch.Tensor, theirs: torch.Tensor) -> torch.Tensor:
    """Relative errors of the rows of logits, until their sequences choose different tokens."""
    same = (ours.argmax(2) == theirs.argmax(2)).cumprod(0).bool()
    comparable = torch.cat([torch.ones_like(same[:1]), same[:-1]])
    errors: torch.Tensor = (ours - theirs).norm(dim=2) / theirs.norm(dim=2)
    return errors[comparable]


def run(plugin: bool) -> Run:
    engine = start(plugin)
    return Run(logits_of(engine), [speed(engine, *load) for load in LOADS])


def main() -> None:
    runs = []
    for plugin in (False, True):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            runs.append(process.submit(run, plugin).result())
    off, on = runs
    for (sequences, prompt, steps), before, after in zip(LOADS, off.speeds, on.speeds, strict=True):
        print(f"{sequences} x ({prompt} + {steps}) tokens: {before:.0f}/s off, {after:.0f}/s on")
    errors = differences(on.logits, off.logits)
    print(
        f"{len(errors)} rows of logits differ by {errors.median():.3f}, at most {errors.max():.3f}"
    )
    if not errors.max() < TOLERANCE:
        sys.exit(f"that is more than {TOLERANCE}")


if __name__ == "__main__":
    main()

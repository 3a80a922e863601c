"""Qwen3-30B-A3B-FP8 with a third of its layers, a small vocabulary and random weights."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch.nn import functional

LAYERS, HIDDEN, WORDS = 16, 2048, 16384
HEADS, KV_HEADS, HEAD, THETA = 32, 4, 128, 1e6
EXPERTS, TOP, WIDTH = 128, 8, 768
_EPSILON = 1e-6
# As GPT-2 starts its layers. At full size, random layers amplify each other's rounding.
_RESIDUAL_GAIN = (2 * LAYERS) ** -0.5

Tensors = dict[str, torch.Tensor]


def config() -> dict[str, object]:
    return {
        "architectures": ["Qwen3MoeForCausalLM"],
        "model_type": "qwen3_moe",
        "dtype": "bfloat16",
        "num_hidden_layers": LAYERS,
        "hidden_size": HIDDEN,
        "vocab_size": WORDS,
        "rms_norm_eps": _EPSILON,
        "num_attention_heads": HEADS,
        "num_key_value_heads": KV_HEADS,
        "head_dim": HEAD,
        "rope_theta": THETA,
        "num_experts": EXPERTS,
        "num_experts_per_tok": TOP,
        "moe_intermediate_size": WIDTH,
        "norm_topk_prob": True,
        "quantization_config": {
            "quant_method": "fp8",
            "activation_scheme": "dynamic",
            "weight_block_size": [128, 128],
            "modules_to_not_convert": [f"model.layers.{index}.mlp.gate" for index in range(LAYERS)],
        },
    }


def _parts(device: torch.device) -> Iterator[Tensors]:
    """The tensors outside the layers, and then those of each layer."""
    random = torch.Generator(device).manual_seed(0)

    def normal(*shape: int, size: float = 1) -> torch.Tensor:
        return (torch.randn(shape, generator=random, device=device) * size).bfloat16()

    def projections(names: list[str], n: int, k: int, gain: float = 1) -> Tensors:
        values = normal(len(names), n, k, size=64).clamp_(-448, 448).to(torch.float8_e4m3fn)
        scales = normal(len(names), n // 128, k // 128, size=0.25).float().exp()
        parts = {"weight": values, "weight_scale_inv": scales * gain / 64 / k**0.5}
        return {f"{n}.{part}": x for part in parts for n, x in zip(names, parts[part], strict=True)}

    yield {
        "model.embed_tokens.weight": normal(WORDS, HIDDEN),
        "model.norm.weight": torch.ones(HIDDEN),
        "lm_head.weight": normal(WORDS, HIDDEN, size=HIDDEN**-0.5),
    }
    for _ in range(LAYERS):
        layer = {"mlp.gate.weight": normal(EXPERTS, HIDDEN, size=2 * HIDDEN**-0.5)}
        for norm in ("input_layernorm", "post_attention_layernorm"):
            layer[f"{norm}.weight"] = torch.ones(HIDDEN)
        for norm in ("q_norm", "k_norm"):
            layer[f"self_attn.{norm}.weight"] = torch.ones(HEAD)
        for name, heads in (("q", HEADS), ("k", KV_HEADS), ("v", KV_HEADS)):
            layer |= projections([f"self_attn.{name}_proj"], heads * HEAD, HIDDEN)
        layer |= projections(["self_attn.o_proj"], HIDDEN, HEADS * HEAD, _RESIDUAL_GAIN)
        experts = [f"mlp.experts.{index}" for index in range(EXPERTS)]
        for name in ("gate", "up"):
            layer |= projections([f"{each}.{name}_proj" for each in experts], WIDTH, HIDDEN)
        downs = [f"{each}.down_proj" for each in experts]
        yield layer | projections(downs, HIDDEN, WIDTH, _RESIDUAL_GAIN)


def weights(device: torch.device) -> Iterator[tuple[str, torch.Tensor]]:
    """By their names in a checkpoint. They are the same at each call."""
    parts = _parts(device)
    yield from next(parts).items()
    for index, layer in enumerate(parts):
        yield from ((f"model.layers.{index}.{name}", x) for name, x in layer.items())


def _norm(x: torch.Tensor) -> torch.Tensor:
    return functional.rms_norm(x, x.shape[-1:], eps=_EPSILON)


def _project(x: torch.Tensor, layer: Tensors, name: str) -> torch.Tensor:
    scales = layer[f"{name}.weight_scale_inv"].repeat_interleave(128, 0).repeat_interleave(128, 1)
    return x @ (layer[f"{name}.weight"].float() * scales).T


def _attend(x: torch.Tensor, layer: Tensors) -> torch.Tensor:
    q, k, v = (
        _project(x, layer, f"self_attn.{name}_proj").unflatten(2, (-1, HEAD)).transpose(1, 2)
        for name in "qkv"
    )
    rates = THETA ** -(torch.arange(0, HEAD, 2, device=x.device) / HEAD)
    turns = torch.exp(1j * torch.arange(x.shape[1], device=x.device)[:, None] * rates)

    def rotated(heads: torch.Tensor) -> torch.Tensor:
        pairs = torch.complex(*_norm(heads).chunk(2, -1)) * turns
        return torch.cat([pairs.real, pairs.imag], -1)

    mixed = functional.scaled_dot_product_attention(
        rotated(q), rotated(k), v, is_causal=True, enable_gqa=True
    )
    return _project(mixed.transpose(1, 2).flatten(2), layer, "self_attn.o_proj")


def _run_experts(x: torch.Tensor, layer: Tensors) -> torch.Tensor:
    best, ids = (x @ layer["mlp.gate.weight"].float().T).topk(TOP)
    factors = x.new_zeros(*x.shape[:2], EXPERTS).scatter_(2, ids, best.softmax(2))
    total = torch.zeros_like(x)
    for index in range(EXPERTS):
        gate, up = (_project(x, layer, f"mlp.experts.{index}.{n}_proj") for n in ("gate", "up"))
        hidden = functional.silu(gate) * up * factors[..., index, None]
        total += _project(hidden, layer, f"mlp.experts.{index}.down_proj")
    return total


def logits(ids: torch.Tensor) -> torch.Tensor:
    """For `ids[sequences, tokens]`, in FP32 throughout, with no activation quantised."""
    parts = _parts(ids.device)
    ends = next(parts)
    x = ends["model.embed_tokens.weight"][ids].float()
    for layer in parts:
        x += _attend(_norm(x), layer)
        x += _run_experts(_norm(x), layer)
    return _norm(x) @ ends["lm_head.weight"].float().T

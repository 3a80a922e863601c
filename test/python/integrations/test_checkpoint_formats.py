"""Small models in each published 4-bit and coarse FP8 format, against their dequantised selves."""

import json

import pytest
from test_checkpoint import E4M3, E8M0, QWEN, layer, place, save, torch  # noqa: F401
from test_checkpoint_models import MODELS, ROUTED, Fused, assert_near, bytes_of, swapped

import gemmc as g
from gemmc.checkpoint import Checkpoint, from_pretrained, swap_linears
from gemmc.nn import WeightLinear

# ruff: noqa: F811 (`place` is a fixture.)

pytestmark = pytest.mark.filterwarnings("error:.*left unused")

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])
COMPRESSED = {"quant_method": "compressed-tensors"}


def draw(form, *shape):
    """A weight's tensors by their suffixes, and its values."""
    *stack, n, k = shape
    if form in ("channel", "tensor"):
        values = (torch.randn(shape) * 100).clamp(-448, 448).to(E4M3)
        scale = (torch.rand((*stack, n, 1) if form == "channel" else ()) + 1) * 3e-4
        return {"weight": values, "weight_scale": scale}, values.float() * scale
    packed = torch.randint(256, (*stack, n, k // 2), dtype=torch.uint8)
    codes, group = torch.stack([packed & 15, packed >> 4], -1).flatten(-2).long(), 32
    exponents = torch.randint(118, 122, (*stack, n, k // 32), dtype=torch.uint8)
    values, scales = E2M1[codes], exponents.view(E8M0).float()
    if form == "gpt-oss":
        tensors = {"blocks": packed.unflatten(-1, (-1, 16)), "scales": exponents}
    elif form == "deepseek":
        tensors = {"weight": packed.view(torch.int8), "scale": exponents.view(E8M0)}
    elif form == "nvfp4":
        small, group = (torch.rand(n, k // 16) * 64 + 16).to(E4M3), 16
        divisor = torch.rand(1) * 2000 + 3000
        tensors = {"weight_packed": packed, "weight_scale": small, "weight_global_scale": divisor}
        scales = small.float() / divisor
    else:
        values, scales = codes - 8.0, (scales * (1 + torch.rand(scales.shape)) / 2).bfloat16()
        tensors = {"weight_packed": packed.view(torch.int32), "weight_scale": scales}
        tensors["weight_shape"] = torch.tensor([n, k])
    return tensors, values * scales.float().repeat_interleave(group, -1)


CONFIGS = MODELS | {
    "GptOss": ROUTED | {"head_dim": 64, "num_local_experts": 4, "intermediate_size": 160},
    "DeepseekV4": ROUTED
    | {"n_routed_experts": 4, "moe_intermediate_size": 128, "head_dim": 64, "q_lora_rank": 64}
    | {"num_key_value_heads": 1, "o_groups": 2, "o_lora_rank": 32, "swiglu_limit": 0.5}
    | {"layer_types": ["sliding_attention"], "mlp_layer_types": ["moe"]},
}
# The model, its weights' form, which layers have it, and its settings. Kimi-K2.5's language model
# is a DeepSeek-V3.
PUBLISHED = {
    "gpt-oss": ("GptOss", "gpt-oss", ".experts.", {"quant_method": "mxfp4"}),
    "DeepSeek-V4": ("DeepseekV4", "deepseek", ".experts.", QWEN | {"scale_fmt": "ue8m0"}),
    "Kimi-K2.5": ("DeepseekV3", "int4", ".experts.", COMPRESSED | {"format": "pack-quantized"}),
    "FP8 by channel": ("Qwen3Moe", "channel", "_proj", COMPRESSED),
    "FP8 by tensor": ("Qwen3Moe", "tensor", ".experts.", {"quant_method": "fp8"}),
    "NVFP4": ("Qwen3Moe", "nvfp4", ".experts.", COMPRESSED),
}


def publish(folder, name):
    """Writes a model as the hub has it. Returns its dequantised self."""
    transformers = pytest.importorskip("transformers", "5.27")
    load_file = pytest.importorskip("safetensors.torch").load_file
    kind, form, chosen, settings = PUBLISHED[name]
    config = getattr(transformers, f"{kind}Config")(**CONFIGS[kind])
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder / "wide")
    plain, tensors = load_file(folder / "wide/model.safetensors"), {}
    for key, value in plain.items():
        if chosen in key and key.endswith(".weight") and value.dim() == 2:
            parts, plain[key] = draw(form, *value.shape)
            tensors |= {key.removesuffix("weight") + suffix: x for suffix, x in parts.items()}
        elif chosen in key and value.dim() == 3:
            parts, values = draw(form, *value.mT.shape)
            plain[key] = values.mT.contiguous()
            tensors |= {f"{key}_{suffix}": x for suffix, x in parts.items()}
        else:
            is_drawn = key.endswith(("gate.weight", "router.weight", "proj_bias"))
            tensors[key] = plain[key] = torch.randn(value.shape) / 8 if is_drawn else value.clone()
    document = json.loads((folder / "wide/config.json").read_text())
    save(folder / "wide", plain, document)
    save(folder, tensors, document | {"quantization_config": settings}, shards=2)
    return transformers.AutoModelForCausalLM.from_pretrained(folder / "wide").eval()


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_model_matches_its_dequantised_self_and_saves_as_it_came(place, tmp_path, name):
    model, tokens = publish(tmp_path, name).to(place), torch.randint(96, (1, 12)).to(place)
    loaded = from_pretrained(tmp_path, device=place, dtype=torch.float32)
    routes = torch.rand(12, 4).argsort()[:, :2].contiguous(), torch.rand(12, 2)
    inputs = [x.to(place) for x in (torch.randn(12, 128), *routes)]
    with torch.no_grad():
        ours, theirs = (each.model.layers[0].mlp.experts(*inputs) for each in (loaded, model))
        is_fp8 = name.startswith(("FP8", "DeepSeek"))
        assert (ours - theirs).norm() < (0.08 if is_fp8 else 0.01) * theirs.norm()
        actual = loaded(tokens).logits
        assert_near(actual, model(tokens).logits)
        swap_linears(model, tmp_path)
        torch.testing.assert_close(model(tokens).logits, actual)
    loaded.cpu().save_pretrained(tmp_path / "saved")
    again = from_pretrained(tmp_path / "saved", device="cpu", dtype=torch.float32)
    assert bytes_of(again.state_dict()) == bytes_of(loaded.state_dict())


def test_stacked_experts_with_a_scale_for_each_channel_and_gelu(place, tmp_path):
    (first, gate_up), (second, down) = draw("channel", 2, 192, 128), draw("channel", 2, 128, 96)
    stacks = {"gate_up_proj": first, "down_proj": second}
    tensors = {f"experts.{name}{s[6:]}": x for name, own in stacks.items() for s, x in own.items()}
    save(tmp_path, tensors, {"quantization_config": COMPRESSED})
    module = Fused()
    module.act_fn = torch.nn.GELU()
    model = swapped(tmp_path, module, device=place)
    assert bytes_of(model.state_dict()) == bytes_of(tensors)
    x = torch.randn(3, 128) * 4
    gate, up = (x @ gate_up[1].T).chunk(2, -1)
    expected = (module.act_fn(gate) * up) @ down[1].T
    inputs = [each.to(place) for each in (x, torch.ones(3, 1).long(), torch.ones(3, 1))]
    actual = model["experts"](*inputs)
    assert (actual.cpu() - expected).norm() < 0.08 * expected.norm()
    run = torch.compile(model["experts"], fullgraph=True, backend="aot_eager", dynamic=False)
    assert torch.equal(run(*inputs), actual)


@pytest.mark.parametrize("form", ["int4", "nvfp4", "deepseek"])
def test_a_linear_layer_keeps_its_tensors_and_compiles(place, tmp_path, form, monkeypatch):
    parts, values = draw(form, 64, 128)
    tensors = {f"up.{suffix}": x for suffix, x in (parts | {"bias": torch.randn(64)}).items()}
    save(tmp_path, tensors, {"quantization_config": COMPRESSED})
    model = torch.nn.ModuleDict({"up": torch.nn.Linear(128, 64)})
    assert swap_linears(model, tmp_path, device=place) == ["up"]
    assert bytes_of(model.half().state_dict()) == bytes_of(tensors)
    scales = model["up"].scale if form == "deepseek" else model["up"].weight_scale
    assert scales.stride(0) * scales.element_size() == 16
    x = torch.randn(2, 3, 128).bfloat16().float().to(place)
    y = model["up"](x)
    torch.testing.assert_close(y.cpu(), x.cpu() @ values.T + tensors["up.bias"], rtol=0, atol=1e-4)
    assert torch.equal(torch.compile(model["up"], fullgraph=True, backend="aot_eager")(x), y)
    with pytest.raises(g.ArgumentError, match="no gradient passes through a WeightLinear"):
        model["up"](x.requires_grad_()).sum().backward()
    # Decoding goes straight to the kernel.
    monkeypatch.setattr(WeightLinear, "_run", lambda *_: pytest.fail("it took the general path"))
    torch.testing.assert_close(model["up"](x.detach().bfloat16()), y.bfloat16())


def test_a_layer_made_from_a_weight(place):
    parts, values = draw("deepseek", 64, 128)
    codes = parts["weight"].view(torch.float4_e2m1fn_x2)
    up = WeightLinear(g.Weight(codes, parts["scale"], format="mxfp4")).to(place)
    assert list(up.state_dict()) == ["weight", "weight_scale"]
    assert torch.equal(up(torch.eye(128).bfloat16().to(place)).float().cpu(), values.T)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"weight_shape": torch.tensor([64, 64])}, "no other width is read"),
        ({"weight_g_idx": torch.zeros(128)}, "reorders K"),
        ({"weight_scale": torch.ones(64, 3)}, r"cannot read `up`: `scales` .* must have shape"),
        ({"weight_zero_point": torch.zeros(64, 4).char()}, "`zero_points` .* must have dtype i32"),
        ({"weight": torch.ones(64, 128)}, "has both `up.weight` and `up.weight_packed`"),
    ],
)
def test_four_bits_that_would_be_misread_are_refused(tmp_path, change, message):
    tensors = {f"up.{suffix}": x for suffix, x in (draw("int4", 64, 128)[0] | change).items()}
    save(tmp_path, tensors, {"quantization_config": COMPRESSED})
    with pytest.raises(g.ArgumentError, match=message):
        Checkpoint(tmp_path)

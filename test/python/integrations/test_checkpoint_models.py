"""Models that do not hold their weights as checkpoints do: fused experts, and renamed layers."""

import json

import pytest
from test_checkpoint import E4M3, E8M0, QWEN, dequantised, layer, place, save, torch  # noqa: F401

import gemmc as g
from gemmc.checkpoint import Checkpoint, from_pretrained, swap_linears

# ruff: noqa: F811 (`place` is a fixture.)

pytestmark = pytest.mark.filterwarnings("error:.*left unused")

PROJECTIONS = ("gate_proj", "up_proj", "down_proj")


class Fused(torch.nn.Module):
    """Has what transformers 5 puts on its experts."""

    is_transposed = False

    def __init__(self, f=96):
        super().__init__()
        self.gate_up_proj = torch.nn.Parameter(torch.empty(2, 2 * f, 128))
        self.down_proj = torch.nn.Parameter(torch.empty(2, 128, f))
        self.act_fn = torch.nn.SiLU()


def experts(f=96):
    tensors = {}
    for i in range(2):
        for name, shape in zip(PROJECTIONS, [(f, 128), (f, 128), (128, f)], strict=True):
            tensors |= layer(f"experts.{i}.{name}", *shape)
    return tensors


def stacks(f=96, is_transposed=False):
    tensors = {}
    for name, shape in [("gate_up_proj", (2 * f, 128)), ("down_proj", (128, f))]:
        pairs = [layer(name, *shape).values() for _ in range(2)]
        for suffix, parts in zip(["", "_scale_inv"], zip(*pairs, strict=True), strict=True):
            stack = torch.stack(parts)
            tensors[f"experts.{name}{suffix}"] = stack.mT.contiguous() if is_transposed else stack
    return tensors


def swapped(folder, module, **options):
    model = torch.nn.ModuleDict({"experts": module})
    assert swap_linears(model, folder, **options) == ["experts"]
    return model


def bytes_of(state):
    return {name: x.cpu().flatten().view(torch.uint8).tolist() for name, x in state.items()}


@pytest.mark.parametrize(("f", "stored"), [(96, torch.float32), (160, E8M0), (256, torch.bfloat16)])
def test_experts_keep_their_bits_and_their_own_scales(place, tmp_path, f, stored):
    tensors = {k: x.to(stored) if "scale" in k else x for k, x in experts(f).items()}
    save(tmp_path, tensors)
    model = swapped(tmp_path, Fused(f), device=place).half()
    assert bytes_of(model.state_dict()) == bytes_of(tensors)

    x, ids, weights = torch.randn(5, 128) / 8, torch.rand(5, 2).argsort(), torch.rand(5, 2)
    expected = torch.zeros(5, 128)
    for i in range(2):
        names = [f"experts.{i}.{name}.weight" for name in PROJECTIONS]
        gate, up, down = (dequantised(tensors[n], tensors[f"{n}_scale_inv"]) for n in names)
        y = (torch.nn.functional.silu(x @ gate.T) * (x @ up.T)) @ down.T
        expected += (weights * (ids == i)).sum(1, keepdim=True) * y
    inputs = [each.to(place) for each in (x, ids, weights)]
    actual = model["experts"](*inputs)
    assert (actual.cpu() - expected).norm() < 0.08 * expected.norm()
    run = torch.compile(model["experts"], fullgraph=True, backend="aot_eager", dynamic=False)
    assert torch.equal(run(*inputs), actual)
    with pytest.raises(g.ArgumentError, match="no gradient passes"):
        model["experts"](inputs[0].requires_grad_(), *inputs[1:]).sum().backward()


def test_experts_load_the_state_that_they_save(tmp_path):
    save(tmp_path, experts())
    model, other = swapped(tmp_path, Fused()), experts()
    model.load_state_dict(other)
    assert bytes_of(model.state_dict()) == bytes_of(other)
    name = "experts.1.up_proj.weight"
    with pytest.raises(g.ArgumentError, match="would be rounded"):
        model.load_state_dict(other | {name: other[name].float()})
    with pytest.raises(RuntimeError, match=r"must have shape \[96, 128\]"):
        model.load_state_dict(other | {name: other[name][:1]})
    other["experts.2.up_proj.weight"] = other.pop(name)
    assert model.load_state_dict(other, strict=False) == ([name], ["experts.2.up_proj.weight"])


def check_stacks(place, model, tensors, activate, size=1 / 8):
    x, ids, weights = torch.randn(5, 128) * size, torch.rand(5, 2).argsort(), torch.rand(5, 2)
    expected = torch.zeros(5, 128)
    for i in range(2):
        gate_up, down = (
            dequantised(tensors[name][i], tensors[f"{name}_scale_inv"][i])
            for name in ("experts.gate_up_proj", "experts.down_proj")
        )
        expected += (weights * (ids == i)).sum(1, keepdim=True) * (activate(x @ gate_up.T) @ down.T)
    actual = model["experts"](*(each.to(place) for each in (x, ids, weights)))
    assert (actual.cpu() - expected).norm() < 0.1 * expected.norm()


def swiglu(gate_up, alpha=1, beta=0, limit=1e30):
    gate, up = gate_up.chunk(2, dim=-1)
    gate = gate.clamp(max=limit)
    return gate * torch.sigmoid(alpha * gate) * (up.clamp(-limit, limit) + beta)


@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize("f", [64, 96, 128])
def test_experts_that_come_stacked_keep_their_bits(place, tmp_path, f, is_transposed):
    stored = stacks(f, is_transposed)
    save(tmp_path, stored)
    model = swapped(tmp_path, Fused(f), device=place)
    tensors = {name: x.mT.contiguous() if is_transposed else x for name, x in stored.items()}
    assert bytes_of(model.state_dict()) == bytes_of(tensors)
    check_stacks(place, model, tensors, swiglu)


def test_stacks_of_other_shapes_are_refused(tmp_path):
    save(tmp_path, stacks(96))
    with pytest.raises(g.ArgumentError, match=r"must have shapes \[\[2, 64, 128\], "):
        swapped(tmp_path, Fused(32))


@pytest.mark.parametrize(
    ("attributes", "options"),
    [
        ({"limit": 1}, {"limit": 1}),
        ({"limit": 1}, {}),
        ({"swiglu_limit": 1.0, "swiglu_alpha": 4.0}, {"limit": 1, "alpha": 4, "beta": 1}),
    ],
)
def test_experts_clamp_as_their_module_does(place, tmp_path, attributes, options):
    save(tmp_path, tensors := stacks(128))
    module = Fused(128)
    vars(module).update(attributes, _apply_gate=lambda gate_up: swiglu(gate_up, **options))
    model = swapped(tmp_path, module, device=place)
    assert swap_linears(model, tmp_path) == ["experts"]
    check_stacks(place, model, tensors, module._apply_gate)


def test_experts_honour_ue8m0(place, tmp_path):
    save(tmp_path, tensors := stacks(128), {"quantization_config": QWEN | {"scale_fmt": "ue8m0"}})
    inputs = torch.randn(5, 128), torch.rand(5, 2).argsort(), torch.rand(5, 2)
    arguments = [each.to(place) for each in (*inputs, *tensors.values())]
    actual = swapped(tmp_path, Fused(128), device=place)["experts"](*arguments[:3])
    assert torch.equal(actual, g.ops.moe(*arguments, power_of_two=True))
    assert not torch.equal(actual, g.ops.moe(*arguments))


def clamped(gate_up):
    gate, up = gate_up.chunk(2, dim=-1)
    return torch.nn.functional.silu(gate) * up.clamp(-100, 100)


@pytest.mark.parametrize(
    ("attributes", "change", "message"),
    [
        ({"act_fn": torch.nn.Tanh()}, {}, "not plain SwiGLU"),
        ({"_apply_gate": clamped}, {}, "not plain SwiGLU"),
        ({"is_transposed": True}, {}, "not known to be a gate's rows"),
        ({"is_concatenated": False}, {}, "not known to be a gate's rows"),
        ({"norm": torch.nn.RMSNorm(128)}, {}, "it holds .* norm.weight"),
        ({}, {"experts.0.up_proj.bias": torch.ones(96)}, "no place for `experts.0.up_proj.bias`"),
        ({}, layer("experts.2.up_proj", 96, 128), "no place for `experts.2"),
        ({}, dict.fromkeys(layer("experts.1.up_proj")), "has no `1.up_proj.weight`"),
        ({}, layer("experts.1.up_proj", 64, 128), r"must have shape \[96, 128\]"),
        ({}, {"experts.0.up_proj.weight": torch.ones(96, 128)}, "is F8_E4M3 but .* is F32"),
        ({}, {"experts.down_proj": torch.ones(2, 128, 96).to(E4M3)}, "must have one of scale_inv"),
        ({}, stacks(), "no place for `experts.down_proj`"),
        ({"forward": lambda *_: 0}, {}, "its `forward`, in Fused, overrides"),
        ({"_apply_gate": clamped, "limit": 100}, {}, "not plain SwiGLU"),
    ],
)
def test_experts_that_moe_does_not_compute_are_refused(tmp_path, attributes, change, message):
    save(tmp_path, {name: x for name, x in (experts() | change).items() if x is not None})
    module = Fused()
    for name, value in attributes.items():
        setattr(module, name, value)
    with pytest.raises(g.ArgumentError, match=message):
        swapped(tmp_path, module)


def test_experts_with_other_blocks_are_refused(tmp_path):
    tensors = {k: torch.ones(2, 2) if "scale" in k else x for k, x in experts(128).items()}
    save(tmp_path, tensors, {"weight_block_size": [64, 64]})
    with pytest.raises(g.ArgumentError, match=r"blocks must be \(128, 128\), not \(64, 64\)"):
        swapped(tmp_path, Fused(128))


SIZES = {
    "vocab_size": 96,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
}
ROUTED = SIZES | {"num_experts_per_tok": 2}
VISION = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2}
VISION |= {"out_hidden_size": 128}
MODELS = {
    "Qwen3Moe": ROUTED | {"head_dim": 64, "num_experts": 4, "moe_intermediate_size": 160},
    "DeepseekV3": ROUTED
    | {"n_routed_experts": 4, "moe_intermediate_size": 128, "first_k_dense_replace": 0}
    | {"n_group": 1, "topk_group": 1, "q_lora_rank": 128, "kv_lora_rank": 128}
    | {"qk_rope_head_dim": 32, "qk_nope_head_dim": 32, "v_head_dim": 32},
    "Mixtral": ROUTED | {"num_local_experts": 4},
    "Qwen2_5_VL": {
        "text_config": SIZES | {"rope_scaling": {"type": "mrope", "mrope_section": [8, 12, 12]}},
        "vision_config": VISION,
    },
    "Qwen3VLMoe": {
        "text_config": ROUTED
        | {"head_dim": 64, "num_experts": 2, "moe_intermediate_size": 256}
        | {"rope_scaling": {"rope_type": "default", "mrope_section": [8, 12, 12]}},
        "vision_config": VISION | {"deepstack_visual_indexes": []},
    },
    "Qwen3_5": {
        "text_config": SIZES | {"head_dim": 64, "layer_types": ["full_attention"]},
        "vision_config": VISION,
    },
}


def publish(folder, kind, is_plain=lambda name: False, scale_name="weight_scale_inv"):
    """Writes a model as the hub has it. Returns what loads its dequantised self."""
    transformers = pytest.importorskip("transformers")
    load_file = pytest.importorskip("safetensors.torch").load_file
    if not hasattr(transformers, f"{kind}Config"):
        pytest.skip(f"transformers has no {kind}")
    config = getattr(transformers, f"{kind}Config")(**json.loads(json.dumps(MODELS[kind])))
    has_eyes = "vision_config" in MODELS[kind]
    auto = getattr(transformers, f"AutoModelFor{'ImageTextToText' if has_eyes else 'CausalLM'}")
    wide = folder / "wide"
    # This undoes the fusing and the renaming.
    auto.from_config(config).save_pretrained(wide)
    plain, tensors = load_file(wide / "model.safetensors"), {}
    for name, value in plain.items():
        is_linear = value.dim() == 2 and ("proj" in name or ".experts." in name)
        if value.dim() == 3 and ".experts." in name and not is_plain(name):
            scale = torch.rand(len(value), *(size // 128 for size in value.shape[1:])).exp2() * 4e-4
            tensors[name] = (torch.randn(value.shape) * 100).clamp(-448, 448).to(E4M3)
            tensors[f"{name}_scale_inv"] = scale
            plain[name] = torch.stack([*map(dequantised, tensors[name], scale)])
        elif is_linear and "visual" not in name and not is_plain(name):
            # Blocks of unlike sizes, so that a misplaced scale shows.
            scale = torch.rand([g.cdiv(size, 128) for size in value.shape]).mul(2).exp2() * 2e-4
            tensors[name] = (torch.randn(value.shape) * 100).clamp(-448, 448).to(E4M3)
            tensors[name.removesuffix("weight") + scale_name] = scale
            plain[name] = dequantised(tensors[name], scale)
        else:
            is_router = name.endswith(("gate.weight", "correction_bias"))
            tensors[name] = plain[name] = (
                torch.randn(value.shape) / 8 if is_router else value.clone()
            )
    document = json.loads((wide / "config.json").read_text())
    (folder / "reference").mkdir()
    save(folder / "reference", plain, document)
    save(folder, tensors, document | {"quantization_config": QWEN}, shards=2)
    return lambda: auto.from_pretrained(folder / "reference").eval()


def assert_near(actual, expected):
    """What is left is the rounding of activations, which may also change a token's route."""
    errors = (actual - expected).norm(dim=-1) / expected.norm(dim=-1)
    assert 0 < errors.median() < 0.1


@pytest.mark.parametrize("kind", ["Qwen3Moe", "DeepseekV3"])
def test_a_mixture_of_experts_matches_its_dequantised_self(place, tmp_path, kind):
    model = publish(tmp_path, kind)().to(place)
    tokens, x = torch.randint(96, (1, 12)).to(place), torch.randn(1, 12, 128).to(place)
    loaded = from_pretrained(tmp_path, device=place, dtype=torch.float32)
    assert not any(".experts." in name for name, _ in loaded.named_parameters())
    with torch.no_grad():
        ours, theirs = (each.model.layers[0].mlp(x)[0] for each in (loaded, model))
        assert (ours - theirs).norm() < 0.08 * theirs.norm()
        actual = loaded(tokens).logits
        assert_near(actual, model(tokens).logits)
        swap_linears(model, tmp_path)
        # PyTorch's own products round by their weights' alignment.
        torch.testing.assert_close(model(tokens).logits, actual)


@pytest.mark.gpu
def test_a_mixture_of_experts_generates_in_bf16(tmp_path):
    publish(tmp_path, "Qwen3Moe")
    prompt = torch.ones(1, 4, dtype=torch.long, device="cuda")
    tokens = from_pretrained(tmp_path).generate(prompt, min_new_tokens=4, max_new_tokens=4)
    assert tokens.shape == (1, 8)


def test_experts_that_are_not_fp8_are_stacked_as_they_are(tmp_path):
    model = publish(tmp_path, "Qwen3Moe", is_plain=lambda name: ".experts." in name)()
    loaded = from_pretrained(tmp_path, device="cpu", dtype=torch.float32)
    ours, theirs = (each.model.layers[0].mlp.state_dict() for each in (loaded, model))
    assert bytes_of(ours) == bytes_of(theirs)


def test_a_routers_bias_is_not_rounded(tmp_path):
    publish(tmp_path, "DeepseekV3")
    name = "model.layers.0.mlp.gate.e_score_correction_bias"
    loaded = from_pretrained(tmp_path, device="cpu").state_dict()[name]
    assert torch.equal(loaded, Checkpoint(tmp_path).tensor(name, "cpu"))


@pytest.mark.parametrize("kind", ["Mixtral", "Qwen2_5_VL", "Qwen3VLMoe", "Qwen3_5"])
def test_renamed_layers_are_found(tmp_path, kind):
    torch.manual_seed(0)
    model, tokens = publish(tmp_path, kind)(), torch.randint(96, (1, 12))
    with torch.no_grad(), g.emulate(sms=8):
        actual = from_pretrained(tmp_path, device="cpu", dtype=torch.float32)(tokens).logits
        assert_near(actual, model(tokens).logits)
        swap_linears(model, tmp_path)
        torch.testing.assert_close(model(tokens).logits, actual)


@pytest.mark.parametrize("way", ["from_pretrained", "swap_linears"])
@pytest.mark.parametrize("kind", MODELS)
def test_save_pretrained_writes_what_was_loaded(tmp_path, kind, way):
    build = publish(tmp_path, kind, lambda name: "o_proj" in name, "weight_scale")
    if way == "from_pretrained":
        model = from_pretrained(tmp_path, device="cpu", dtype=torch.float32)
    else:
        swap_linears(model := build(), tmp_path)
    model.save_pretrained(tmp_path / "saved", max_shard_size="200KB")
    form = json.loads((tmp_path / "saved/config.json").read_text())["quantization_config"]
    assert form["quant_method"] == "fp8"
    assert any(name.endswith("o_proj") for name in form["modules_to_not_convert"])
    first, second = (
        from_pretrained(folder, device="cpu", dtype=torch.float32).state_dict()
        for folder in (tmp_path, tmp_path / "saved")
    )
    assert bytes_of(second) == bytes_of(first)

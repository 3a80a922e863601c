"""Block-FP8 checkpoints in their published forms, and a small Qwen3 saved as Qwen's are."""

import json
import subprocess
import sys

import pytest

import gemmc as g

torch = pytest.importorskip("torch")
save_file = pytest.importorskip("safetensors.torch").save_file

from gemmc.checkpoint import Checkpoint, from_pretrained, swap_linears  # noqa: E402
from gemmc.nn import QuantizedLinear  # noqa: E402

E4M3, E8M0 = torch.float8_e4m3fn, torch.float8_e8m0fnu
QWEN = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}
CONFIGS = {
    "weight_scale_inv": {"quantization_config": QWEN},
    "weight_scale": {
        "quantization_config": {
            "quant_method": "compressed-tensors",
            "config_groups": {
                "group_0": {
                    "input_activations": {"block_structure": None, "group_size": 128},
                    "weights": {"block_structure": [128, 128], "strategy": "block"},
                }
            },
        }
    },
    "scale": {"text_config": {"quantization_config": QWEN}},
}


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def place(request):
    torch.manual_seed(0)
    with g.emulate(sms=8):
        yield request.param


def save(folder, tensors, config=CONFIGS["weight_scale_inv"], shards=1):
    """Neighbours go to different shards, so that a weight and its scale part."""
    (folder / "config.json").write_text(json.dumps(config))
    if shards == 1:
        return save_file(tensors, folder / "model.safetensors")
    files = [f"model-{i + 1:05}-of-{shards:05}.safetensors" for i in range(shards)]
    places = {name: files[i % shards] for i, name in enumerate(tensors)}
    for file in files:
        save_file({k: v for k, v in tensors.items() if places[k] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))


def dequantised(weight, scale):
    n, k = weight.shape
    return (
        weight.float() * scale.float().repeat_interleave(128, 0).repeat_interleave(128, 1)[:n, :k]
    )


def layer(name="up", n=144, k=160):
    return {
        f"{name}.weight": torch.randint(-2, 3, (n, k)).to(E4M3),
        f"{name}.weight_scale_inv": 2.0 ** torch.randint(-2, 3, (g.cdiv(n, 128), g.cdiv(k, 128))),
    }


@pytest.mark.parametrize(
    ("name", "stored", "shards"),
    [
        ("weight_scale_inv", torch.float32, 1),
        ("weight_scale", torch.bfloat16, 2),
        ("scale", E8M0, 3),
        ("scale", torch.uint8, 1),
    ],
)
def test_each_published_form_is_read_as_it_is(place, tmp_path, name, stored, shards):
    weight, scale = layer().values()
    kept = scale.to(E8M0 if stored == torch.uint8 else stored)
    tensors = {"up.weight": weight, f"up.{name}": kept.view(stored), "up.bias": torch.ones(144)}
    save(tmp_path, tensors, CONFIGS[name], shards)
    checkpoint = Checkpoint(tmp_path)
    assert checkpoint.layers == ("up",)
    up = checkpoint.linear("up", place)
    assert torch.equal(up.weight.cpu().view(torch.uint8), weight.view(torch.uint8))
    assert up.weight_scale_inv.dtype == kept.dtype
    x = torch.randint(-1, 2, (5, 160)) * 448.0
    assert torch.equal(up(x.to(place)).cpu(), x @ dequantised(weight, scale).T + 1)


@pytest.mark.parametrize(
    ("change", "config", "message"),
    [
        ({"up.weight_scale_inv": torch.ones(1, 2)}, QWEN, r"shape \[2, 2\] .* not F32 of shape"),
        ({"up.weight_scale_inv": torch.ones(1, 1)}, QWEN, "one scale for each tensor"),
        ({"up.weight_scale_inv": torch.ones(144, 1)}, QWEN, "one scale for each channel"),
        ({"up.weight_scale_inv": None}, QWEN, "`up` must have one of .* but has 0"),
        ({"up.scale": torch.ones(2, 2)}, QWEN, "but has 2"),
        ({"up.weight": torch.ones(144, 160)}, QWEN, "nothing is quantised unasked"),
        ({}, {"weight_block_size": [64, 64]}, r"shape \[3, 3\]"),
        ({}, {"weight_block_size": [16, 16]}, r"cannot use the block size .* not \[16, 16\]"),
        ({}, QWEN | {"block_structure": "64x128"}, "more than one block size"),
        ({}, {"quant_method": "fp8"}, "gives no `weight_block_size`"),
    ],
)
def test_a_checkpoint_that_would_be_misread_is_refused(tmp_path, change, config, message):
    tensors = {name: value for name, value in (layer() | change).items() if value is not None}
    save(tmp_path, tensors, {"quantization_config": config})
    with pytest.raises(g.ArgumentError, match=message):
        Checkpoint(tmp_path)


def test_the_block_size_comes_from_the_config(place, tmp_path):
    weight, scale = layer(n=128, k=256)["up.weight"], 2.0 ** torch.randint(-2, 3, (2, 8))
    save(tmp_path, {"up.weight": weight, "up.scale": scale}, {"weight_block_size": [64, 32]})
    wide = weight.float() * scale.repeat_interleave(64, 0).repeat_interleave(32, 1)
    x, gradient = (torch.randint(-1, 2, (5, size), device=place) * 448.0 for size in (256, 128))
    y = Checkpoint(tmp_path).linear("up", place)(x.requires_grad_())
    y.backward(gradient)
    assert torch.equal(y.cpu(), x.cpu() @ wide.T)
    assert torch.equal(x.grad.cpu(), gradient.cpu() @ wide)


def test_damaged_and_missing_files_are_named(tmp_path):
    with pytest.raises(g.ArgumentError, match="no checkpoint at"):
        Checkpoint(tmp_path / "Qwen/Qwen3-8B-FP8")
    save(tmp_path, layer(), shards=2)
    first, second = sorted(tmp_path.glob("*.safetensors"))
    second.unlink()
    with pytest.raises(g.ArgumentError, match=f"cannot read .*{second.name}"):
        Checkpoint(tmp_path)
    first.write_bytes(first.read_bytes()[:-1])
    with pytest.raises(g.ArgumentError, match=f"cannot read .*{first.name}"):
        Checkpoint(tmp_path)
    index = {"weight_map": {"up.weight": "../model.safetensors"}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(g.ArgumentError, match="not in its folder"):
        Checkpoint(tmp_path)


def test_a_lone_file_takes_its_block_from_the_caller(tmp_path):
    save_file(layer(), tmp_path / "rank0.safetensors")
    assert Checkpoint(tmp_path / "rank0.safetensors", block=(128, 128)).layers == ("up",)


def test_a_swap_is_all_or_nothing_and_tells_of_layers_left_over(tmp_path):
    save(tmp_path, layer("a") | layer("b") | layer("draft.extra"))
    linears = {name: torch.nn.Linear(160, 144, bias=False) for name in "abc"}
    for misfit, message in [
        (torch.nn.Linear(160, 8), "in the model is"),
        (torch.nn.Linear(160, 144), "bias"),
    ]:
        model = torch.nn.ModuleDict(linears | {"b": misfit})
        with pytest.raises(g.ArgumentError, match=message):
            swap_linears(model, tmp_path)
        assert model["a"] is linears["a"]
    model = torch.nn.ModuleDict(linears)
    with pytest.warns(UserWarning, match="lacks 1 .* `draft.extra`"):
        assert swap_linears(model, tmp_path) == ["a", "b"]
    assert isinstance(model["b"], QuantizedLinear) and model["c"] is linears["c"]


@pytest.mark.parametrize(
    "name", ["q", "layers.0.q", "layers.0.attention.q", "layers.0.attention.indexer.q"]
)
def test_a_layer_that_the_model_builds_otherwise_is_an_error(tmp_path, name):
    save(tmp_path, layer("layers.0.up") | layer(name))
    up, fused = torch.nn.Linear(160, 144, bias=False), torch.nn.Linear(160, 3 * 144)
    block = torch.nn.ModuleDict({"up": up, "attention": torch.nn.ModuleDict({"qkv": fused})})
    model = torch.nn.ModuleDict({"layers": torch.nn.ModuleList([block])})
    with pytest.raises(g.ArgumentError, match=f"`{name}` is FP8, but .* has no linear layer"):
        swap_linears(model, tmp_path)
    assert block["up"] is up


def test_layers_of_other_stages_are_left_out(tmp_path):
    save(tmp_path, layer("0.up") | layer("1.up") | layer("2.up"))
    block = torch.nn.ModuleDict({"up": torch.nn.Linear(160, 144, bias=False)})
    with pytest.warns(UserWarning, match="lacks 2 "):
        assert swap_linears(torch.nn.Sequential(block, torch.nn.Identity()), tmp_path) == ["0.up"]


@pytest.mark.parametrize("part", ["whole", "block"])
def test_a_compiled_model_is_swapped(tmp_path, part):
    save(tmp_path, layer("0.0"))
    block = torch.nn.Sequential(torch.nn.Linear(160, 144, bias=False))
    if part == "whole":
        model = torch.compile(torch.nn.Sequential(block), backend="eager")
    else:
        model = torch.nn.Sequential(torch.compile(block, backend="eager"))
    x = torch.randn(5, 160)
    with torch.no_grad(), g.emulate(sms=8):
        model(x)
        assert swap_linears(model, tmp_path) == ["0.0"]
        assert torch.equal(model(x), Checkpoint(tmp_path).linear("0.0", "cpu")(x))


def test_a_missing_package_is_named():
    program = "import sys; sys.modules['safetensors'] = None; import gemmc.checkpoint"
    errors = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stderr
    assert errors.endswith("gemmc.checkpoint needs safetensors: pip install safetensors\n")


def save_qwen3(folder):
    """Returns the dequantised model."""
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 128, "vocab_size": 96}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.Qwen3Config(
        **sizes, **heads, num_hidden_layers=2, tie_word_embeddings=True
    )
    model, tensors = transformers.Qwen3ForCausalLM(config).eval(), {}
    for name, value in model.named_parameters():
        if name.endswith("_proj.weight"):
            # Blocks of unlike sizes, so that a misplaced scale shows.
            scale = torch.rand(2, 2).mul(4).exp2().mul(2e-5).bfloat16()
            tensors[name] = (torch.randn(256, 256) * 100).clamp(-448, 448).to(E4M3)
            tensors[f"{name}_scale_inv"] = scale
            value.data = dequantised(tensors[name], scale)
        else:
            tensors[name] = value.data.bfloat16()
            value.data = tensors[name].float()
    save(folder, tensors, config.to_dict() | {"quantization_config": QWEN}, shards=2)
    return model


def test_qwen3_matches_its_dequantised_self(place, tmp_path):
    model, tokens = save_qwen3(tmp_path).to(place), torch.randint(96, (1, 12), device=place)
    with torch.no_grad():
        expected = model(tokens).logits
        loaded = from_pretrained(tmp_path, device=place, dtype=torch.float32)
        actual = loaded(tokens).logits
        # What is left is the rounding of activations to FP8.
        assert 0 < (actual - expected).abs().max() < 0.25 * expected.std()
        assert (actual - expected).norm() < 0.05 * expected.norm()
        assert len(swap_linears(model.model, tmp_path)) == 14
        assert torch.equal(model(tokens).logits, actual)
    assert loaded.lm_head.weight is loaded.model.embed_tokens.weight


@pytest.mark.gpu
def test_qwen3_generates_in_bf16(tmp_path):
    save_qwen3(tmp_path)
    prompt = torch.ones(1, 4, dtype=torch.long, device="cuda")
    assert from_pretrained(tmp_path).generate(prompt, max_new_tokens=4).shape == (1, 8)


def test_a_model_with_a_parameter_missing_is_refused(tmp_path):
    save_qwen3(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"tie_word_embeddings": False}))
    with pytest.raises(g.ArgumentError, match=r"lacks 1 of the model's parameters, as `lm_head"):
        from_pretrained(tmp_path, device="cpu")


def test_from_pretrained_takes_auto_a_file_or_an_open_checkpoint(tmp_path):
    save_qwen3(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    del config["quantization_config"]
    config |= {"dtype": "float16", "torch_dtype": "float16"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(g.ArgumentError, match=r"`Checkpoint\(path, block=\(128, 128\)\)`"):
        from_pretrained(tmp_path, device="cpu")
    opened = Checkpoint(tmp_path, block=(128, 128))
    model = from_pretrained(opened, device="cpu", dtype="auto")
    assert model.dtype == torch.float16
    model.save_pretrained(tmp_path / "saved")
    assert (
        from_pretrained(tmp_path / "saved/model.safetensors", device="cpu").dtype == torch.bfloat16
    )


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({}, {"device": "auto"}, "`device` must be one device"),
        ({}, {"device": "cuda:99"}, 'no device "cuda:99"'),
        ({}, {"dtype": E4M3}, "`dtype` must be bf16 or f16 or f32"),
        ({"vocab_size": 97}, {}, r"has shape \[96, 256\], but .* makes it \[97, 256\]"),
        ({"model_type": "own", "auto_map": {}}, {}, "own code is never run; .* `swap_linears`"),
        ({"model_type": "vit"}, {}, "not a causal language model"),
    ],
)
def test_from_pretrained_explains_what_it_refuses(tmp_path, change, options, message):
    save_qwen3(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | change))
    with pytest.raises(g.ArgumentError, match=message):
        from_pretrained(tmp_path, **{"device": "cpu"} | options)

"""What a checkpoint or a model holds besides FP8 weights: it is honoured, refused or warned of."""

import json

import pytest
from test_checkpoint import (  # noqa: F401
    E8M0,
    QWEN,
    dequantised,
    layer,
    place,
    save,
    save_qwen3,
    torch,
)

import gemmc as g
from gemmc.checkpoint import Checkpoint, from_pretrained, swap_linears
from gemmc.nn import Linear, QuantizedLinear

# ruff: noqa: F811 (`place` is a fixture.)

pytestmark = pytest.mark.filterwarnings("error:.*left unused")

# Every field that compressed-tensors writes for block FP8.
ARGUMENTS = {"actorder": None, "block_structure": [128, 128], "dynamic": False, "group_size": None}
ARGUMENTS |= {"num_bits": 8, "observer": "minmax", "observer_kwargs": {}, "scale_dtype": None}
ARGUMENTS |= {"strategy": "block", "symmetric": True, "type": "float", "zp_dtype": None}
GROUP = {"format": "float-quantized", "targets": ["Linear"], "output_activations": None}
GROUP |= {"weights": ARGUMENTS, "input_activations": ARGUMENTS | {"block_structure": None}}
COMPRESSED = {"quant_method": "compressed-tensors", "config_groups": {"group_0": GROUP}}
COMPRESSED |= {"format": "float-quantized", "global_compression_ratio": None, "ignore": ["lm_head"]}
COMPRESSED |= {"kv_cache_scheme": None, "quantization_status": "compressed", "version": "0.12.2"}
COMPRESSED |= {"sparsity_config": {}, "transform_config": {}}
HADAMARD = {"config_groups": {"v": {"type": "hadamard", "apply": [{"location": "input"}]}}}


def with_weights(**settings):
    return COMPRESSED | {"config_groups": {"group_0": GROUP | {"weights": ARGUMENTS | settings}}}


@pytest.mark.parametrize(
    "config",
    [
        COMPRESSED,
        COMPRESSED | {"sparsity_config": {"format": "dense", "sparsity_structure": "2:4"}},
        COMPRESSED | {"transform_config": {"config_groups": {}}},
        QWEN | {"quant_method": "FP8", "activation_scheme": "static", "a_new_switch": False},
    ],
)
def test_settings_that_change_no_product_are_accepted(tmp_path, config):
    save(tmp_path, layer(), {"quantization_config": config})
    assert Checkpoint(tmp_path).block == (128, 128)


@pytest.mark.parametrize("nest", [lambda x: x, lambda x: {"text_config": x}])
@pytest.mark.parametrize(
    ("config", "message"),
    [
        (COMPRESSED | {"transform_config": HADAMARD}, "transform_config` rotates"),
        (COMPRESSED | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparsity_config` is"),
        (with_weights(permutation=[1, 0]), "group_0.weights.permutation` is not understood"),
        (QWEN | {"online_rotation": True}, "online_rotation` is not understood"),
        (QWEN | {"quant_method": "awq"}, 'quant_method` is "awq", and only "fp8"'),
        (QWEN | {"scale_fmt": "ue4m3"}, 'scale_fmt` is "ue4m3"'),
        ("fp8", "quantization_config` must be a JSON object"),
    ],
)
def test_settings_that_are_not_understood_are_refused(tmp_path, nest, config, message):
    save(tmp_path, layer(), nest({"quantization_config": config}))
    with pytest.raises(g.ArgumentError, match=f"config.json: .*{message}"):
        Checkpoint(tmp_path, block=(128, 128))


def test_zero_points_are_refused(tmp_path):
    save(tmp_path, layer() | {"up.weight_zero_point": torch.eye(2)})
    with pytest.raises(g.ArgumentError, match=r"`up\.weight_zero_point` is not zero"):
        Checkpoint(tmp_path)


def test_tensors_left_unused_are_named(tmp_path):
    extras = {"up.pre_quant_scale": torch.ones(160), "rotation.weight": torch.eye(160)}
    kept = {"up2.weight": torch.ones(8), "rotary_emb.inv_freq": torch.ones(4)}
    save(tmp_path, layer() | extras | kept)
    with pytest.warns(UserWarning, match=r"1 of .* unused: `up\.pre_quant_scale`$"):
        Checkpoint(tmp_path).linear("up", "cpu")
    model = torch.nn.ModuleDict(
        {"up": torch.nn.Linear(160, 144, bias=False), "up2": torch.nn.RMSNorm(8)}
    )
    with pytest.warns(UserWarning, match=r"2 of .*: `rotation\.weight`, `up\.pre_quant_scale`$"):
        swap_linears(model, tmp_path)


def rewrite_qwen3(folder, tensors=(), **settings):
    save_qwen3(folder)
    source, config = Checkpoint(folder), json.loads((folder / "config.json").read_text())
    state = {name: source.tensor(name, "cpu") for name in source._entries}
    config["quantization_config"] |= settings
    save(folder, state | dict(tensors), config, shards=2)


def test_from_pretrained_names_what_it_leaves_unused(tmp_path):
    extras = ["draft.block.norm.weight", "model.layers.0.self_attn.sinks"]
    rewrite_qwen3(tmp_path, {name: torch.ones(2) for name in extras})
    with pytest.warns(UserWarning, match=f"2 of .* unused: `{'`, `'.join(extras)}`$"):
        from_pretrained(tmp_path, device="cpu")


def test_integer_weights_are_not_taken_for_real_ones(tmp_path):
    rewrite_qwen3(tmp_path, {"model.embed_tokens.weight": torch.ones(96, 256, dtype=torch.int8)})
    with pytest.raises(g.ArgumentError, match=r"embed_tokens\.weight` is torch\.int8"):
        from_pretrained(tmp_path, device="cpu")


@pytest.mark.parametrize(
    ("settings", "stored", "is_exact"),
    [
        ({"scale_fmt": "ue8m0"}, torch.float32, True),
        ({}, E8M0, True),
        ({"scale_fmt": "float"}, torch.float32, False),
    ],
)
def test_ue8m0_rounds_the_scales_of_activations(place, tmp_path, settings, stored, is_exact):
    weight, scale = layer().values()
    tensors = {"up.weight": weight, "up.scale": scale.to(stored)}
    save(tmp_path, tensors, {"quantization_config": QWEN | settings})
    up, x = Checkpoint(tmp_path).linear("up", place), torch.randint(-3, 4, (5, 160)).float()
    # Under a scale of 3 / 448, a 1 or a 2 rounds.
    for trains in (False, True):
        y = up(x.to(place).clone().requires_grad_(trains)).cpu()
        assert torch.equal(y, x @ dequantised(weight, scale).T) == is_exact


def test_ue8m0_is_kept_when_saving(tmp_path):
    rewrite_qwen3(tmp_path, scale_fmt="ue8m0")
    from_pretrained(tmp_path, device="cpu").save_pretrained(tmp_path / "saved")
    config = json.loads((tmp_path / "saved/config.json").read_text())
    assert config["quantization_config"]["scale_fmt"] == "ue8m0"
    model = from_pretrained(tmp_path / "saved", device="cpu")
    assert model.model.layers[0].mlp.up_proj.power_of_two


def subclass(forward):
    return type("Own", (torch.nn.Linear,), {"forward": forward})(128, 128)


def swap_into(folder, old):
    save(folder, layer(n=128, k=128) | {"up.bias": torch.ones(128)})
    model = torch.nn.ModuleDict({"up": old})
    swap_linears(model, folder)
    return model["up"]


product = torch.nn.Linear.forward


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: 2 * product(self, x),
        lambda self, x: product(self, x.flip(-1)),
        lambda self, x: product(self, torch.nn.functional.dropout(x, 0.1, self.training)),
        lambda self, x: product(self, x)[..., :64],
        lambda self, x: (product(self, x), None),
        lambda self, x: x @ self.weight + self.bias,
        lambda self, x: x @ self.weight.T,
        lambda self, x: torch.addmm(self.bias, x, self.weight.T, alpha=2),
        lambda self, x, mask: product(self, x),
        lambda self, x: x,
    ],
)
def test_a_forward_that_does_more_than_the_product_is_refused(tmp_path, forward):
    with pytest.raises(g.ArgumentError, match="`up`, a Own, has a `forward` of its own"):
        swap_into(tmp_path, subclass(forward).eval())
    patched = torch.nn.Linear(128, 128)
    patched.forward = forward.__get__(patched)
    with pytest.raises(g.ArgumentError, match="`forward` of its own"):
        swap_into(tmp_path, patched)


@pytest.mark.parametrize(
    "build",
    [
        lambda: subclass(lambda self, x: product(self, x)),
        lambda: subclass(lambda self, x: x @ self.weight.T + self.bias),
        lambda: Linear(128, 128),
    ],
)
def test_a_forward_that_is_only_the_product_is_swapped(tmp_path, build):
    old = build()
    with torch.inference_mode():
        assert isinstance(swap_into(tmp_path, old), QuantizedLinear)


def test_hooks_go_on_running(place, tmp_path):
    old = torch.nn.Linear(128, 128, device=place)
    old.register_forward_pre_hook(lambda _, inputs: torch.zeros_like(*inputs))
    handle = old.register_forward_hook(lambda _, inputs, keywords, y: 3 * y, with_kwargs=True)
    new, x = swap_into(tmp_path, old), torch.randn(2, 128, device=place)
    assert (new(x) == 3).all()
    handle.remove()
    assert (new(x) == 1).all()


def test_a_whole_model_leaves_nothing_unused(tmp_path):
    model = save_qwen3(tmp_path)
    from_pretrained(tmp_path, device="cpu")
    assert len(swap_linears(model.model, tmp_path)) == 14

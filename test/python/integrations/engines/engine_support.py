"""Lets an engine's own layers run on the CPU, and gives them weights and a reference."""

import importlib.abc
import importlib.machinery
import logging
import sys
import types
from contextlib import contextmanager
from unittest import mock

import torch
import torch._dynamo
import torch._inductor.compile_fx  # Before there is a Triton to find.

import gemmc as g

# The most tokens in a step. It is past where the expert layer changes its routing.
TOKENS = 72
# The same, for layers that are tried at one size.
FEW = 3
EXPERTS, TOP, HIDDEN, WIDTH = 4, 2, 256, 256
FP8 = torch.float8_e4m3fn


class _AnyAttribute(type):
    def __getattr__(cls, name):
        if name.startswith("_"):
            raise AttributeError(name)
        return mock.MagicMock(name=name)


class _Hollow(types.ModuleType):
    __file__ = "hollow"

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        value = _AnyAttribute(name, (), {}) if name[0].isupper() else mock.MagicMock(name=name)
        setattr(self, name, value)
        return value


class _Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def __init__(self, packages):
        self._prefixes = tuple(f"{package}." for package in packages)

    def find_spec(self, name, path, target=None):
        # Code that only asks whether a package is installed must hear that it is not.
        is_probe = sys._getframe(2).f_code.co_name == "find_spec"
        if is_probe or not f"{name}.".startswith(self._prefixes):
            return None
        return importlib.machinery.ModuleSpec(name, self, is_package=True)

    def create_module(self, spec):
        return _Hollow(spec.name)

    def exec_module(self, module):
        pass


def hollow_out(packages):
    """These import as mocks. An engine imports them, and the layers under test use none."""
    sys.meta_path.insert(0, _Finder(packages.split()))


def on_two_ranks(main):
    """Runs `main(rank, store)`. Forking saves a second import of the engine."""
    torch.multiprocessing.start_processes(main, (sys.argv[1],), nprocs=2, start_method="fork")


class Log(logging.Handler):
    def __init__(self, engine):
        super().__init__()
        self.lines = []
        logger = logging.getLogger(f"{engine}.gemmc")
        logger.setLevel(logging.INFO)
        logger.addHandler(self)

    def emit(self, record):
        self.lines.append(record.getMessage())


@contextmanager
def serving():
    """Fails if anything compiles or asks the cost model."""
    with (
        mock.patch.object(g.compiler, "compile_for", side_effect=AssertionError("it compiled")),
        mock.patch("gemmc.jit._selection.ask_model", side_effect=AssertionError("it chose tiles")),
        torch.no_grad(),
    ):
        yield


def draw(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float32)


def draw_weight(*shape, seed=0):
    """FP8 values, their scales for blocks of 128 x 128, and what they stand for."""
    values = draw(*shape, seed=seed).to(FP8)
    scales = draw(*shape[:-2], shape[-2] // 128, shape[-1] // 128, seed=seed).abs() / 50 + 0.05
    return (
        values,
        scales,
        values.float() * scales.repeat_interleave(128, -1).repeat_interleave(128, -2),
    )


def pack(codes, dtype=torch.int32):
    """Along the last dimension, lowest bits first."""
    count = 2 * dtype.itemsize
    shifted = codes.long().unflatten(-1, (-1, count)) << torch.arange(count) * 4
    return shifted.sum(-1).to(dtype)


def draw_codes(*shape, seed):
    return torch.randint(16, shape, generator=torch.Generator().manual_seed(seed))


def draw_int4(*shape, seed=0):
    """Codes, a scale and a zero point for each 32, and what they stand for."""
    groups = *shape[:-1], shape[-1] // 32
    codes, zeros = draw_codes(*shape, seed=seed), draw_codes(*groups, seed=seed + 9) // 4 + 6
    scales = (draw(*groups, seed=seed).abs() / 200 + 0.01).bfloat16()
    steps = codes - zeros.repeat_interleave(32, -1)
    return codes, scales, zeros, steps * scales.float().repeat_interleave(32, -1)


def fp8(*shape, seed=0):
    """This and the next six give a checkpoint's tensors by name, and what they stand for."""
    values, scales, weight = draw_weight(*shape, seed=seed)
    return {"weight": values, "weight_scale_inv": scales}, weight


def int4(*shape, seed=0):
    codes, scales, zeros, weight = draw_int4(*shape, seed=seed)
    zeros = pack(zeros.mT).mT.contiguous()
    return {
        "weight_packed": pack(codes),
        "weight_scale": scales,
        "weight_zero_point": zeros,
    }, weight


def symmetric_int4(*shape, seed=0):
    codes, scales, _, _ = draw_int4(*shape, seed=seed)
    weight = (codes - 8) * scales.float().repeat_interleave(32, -1)
    return {"weight_packed": pack(codes), "weight_scale": scales}, weight


def gptq(*shape, seed=0):
    tensors, weight = symmetric_int4(*shape, seed=seed)
    return {"qweight": tensors["weight_packed"].T, "scales": tensors["weight_scale"].T}, weight


def awq(rows, columns, seed=0):
    """It stores the transposes, and packs along N in an order of its own."""
    codes, scales, zeros, weight = draw_int4(rows, columns, seed=seed)
    order = torch.arange(rows).view(-1, 8)[:, [0, 2, 4, 6, 1, 3, 5, 7]].flatten()
    words, zeros = (pack(each.T[:, order]) for each in (codes, zeros))
    return {"qweight": words, "scales": scales.T, "qzeros": zeros}, weight


def fp4(*shape, seed=0, group=32):
    """MXFP4, or with groups of 16 NVFP4."""
    codes = draw_codes(*shape, seed=seed)
    powers = draw_codes(*shape[:-1], shape[-1] // group, seed=seed + 9) // 8 - 6
    sizes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float32)
    weight = torch.cat([sizes, -sizes])[codes] * powers.float().exp2().repeat_interleave(group, -1)
    scales = (powers + 127).to(torch.uint8) if group == 32 else powers.float().exp2().to(FP8)
    return {"weight": pack(codes, dtype=torch.uint8), "weight_scale": scales}, weight


def modelopt_nvfp4(*shape, seed=0):
    tensors, weight = fp4(*shape, seed=seed, group=16)
    factor = torch.full((*shape[:-2], 1), 0.25, dtype=torch.float32)
    return tensors | {"weight_scale_2": factor, "input_scale": factor}, weight / 4


def compressed_tensors(format, **weights):
    """A checkpoint's `quantization_config`."""
    weights = {"num_bits": 4, "strategy": "group", "group_size": 32, **weights}
    group = {"targets": ["Linear"], "weights": weights, "input_activations": None}
    return {"format": format, "config_groups": {"all": group}, "ignore": []}


def compressed_fp4(name):
    """A config for "MXFP4" or "NVFP4", and a function like `fp8` for its tensors."""
    group, strategy = (32, "group") if name == "MXFP4" else (16, "tensor_group")

    def stored(*shape, seed=0):
        tensors, weight = fp4(*shape, seed=seed, group=group)
        tensors["weight_packed"] = tensors.pop("weight")
        if name == "MXFP4":
            return tensors, weight
        divisor = torch.full((*shape[:-2], 1), 4.0, dtype=torch.float32)
        return tensors | {"weight_global_scale": divisor}, weight / 4

    format = f"{name.lower()}-pack-quantized"
    return compressed_tensors(format, type="float", group_size=group, strategy=strategy), stored


INT4 = compressed_tensors("pack-quantized", type="int", symmetric=False)


class Experts:
    """A checkpoint's experts, by the names that both engines give to their projections."""

    def __init__(self, format):
        shapes = {"w1": (WIDTH, HIDDEN), "w3": (WIDTH, HIDDEN), "w2": (HIDDEN, WIDTH)}
        self.projections = {
            name: format(EXPERTS, *shape, seed=seed)
            for seed, (name, shape) in enumerate(shapes.items())
        }

    def load_into(self, layer):
        """Through the engine's own loader, which takes each rank's share."""
        for shard, (tensors, _) in self.projections.items():
            for part, stored in tensors.items():
                name = f"w2_{part}" if shard == "w2" else f"w13_{part}"
                parameter = getattr(layer, name)
                for expert in range(EXPERTS):
                    parameter.weight_loader(parameter, stored[expert], name, shard, expert)

    def __call__(self, x, ids, factors, limit=torch.inf, alpha=1, beta=0):
        w1, w3, w2 = (weight[ids.long()] for _, weight in self.projections.values())
        gate, up = (torch.einsum("th,tkfh->tkf", x.float(), weight) for weight in (w1, w3))
        gate = gate.clamp(max=limit)
        hidden = gate * (alpha * gate).sigmoid() * (up.clamp(-limit, limit) + beta)
        return torch.einsum("tk,tkf,tkhf->th", factors, hidden, w2)


class GptOssExperts(Experts):
    def load_into(self, layer):
        """The model does this itself. The rows of the gate and the up projection alternate."""
        gate, up, down = (tensors for tensors, _ in self.projections.values())
        for part in ("weight", "weight_scale"):
            rows = torch.stack([gate[part], up[part]], 2).flatten(1, 2)
            for name, stored in ((f"w13_{part}", rows), (f"w2_{part}", down[part])):
                getattr(layer, name)[tuple(map(slice, stored.shape))] = stored


def route(logits):
    factors, ids = logits.float().softmax(-1).topk(TOP)
    return ids.int(), factors / factors.sum(-1, keepdim=True)


def assert_near(actual, expected, tolerance):
    """In the norm of each row. Quantising activations costs about 0.03, and BF16 0.003."""
    errors = (actual.float() - expected.float()).norm(dim=-1) / expected.float().norm(dim=-1)
    assert actual.shape == expected.shape and errors.max() < tolerance, errors.max()


def check_deep_gemm_products(dense, contiguous, masked):
    """Each is an engine's wrapper, which must have found the drop-in."""
    a, a_scale = g.ops.quantize(draw(256, 256))
    b, b_scale, weights = draw_weight(2, 128, 256)
    products = (a.float() * a_scale.repeat_interleave(128, 1)) @ weights.mT
    out = torch.zeros(256, 128, dtype=torch.bfloat16)
    dense((a, a_scale), (b[1], b_scale[1]), out)
    assert_near(out, products[1], 0.01)
    contiguous((a, a_scale), (b, b_scale), out, torch.arange(256, dtype=torch.int32) // 128)
    assert_near(out, torch.cat([products[0, :128], products[1, 128:]]), 0.01)
    groups = a.view(2, 128, 256), a_scale.reshape(2, 128, 2)
    masked(groups, (b, b_scale), out.zero_().view(2, 128, 128), torch.tensor([3, 0]).int(), 4)
    assert_near(out[:3], products[0, :3], 0.01)
    assert not out[3:].any()

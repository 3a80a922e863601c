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


class Experts:
    """A checkpoint's experts, by the names that both engines give to their projections."""

    def __init__(self):
        shapes = {"w1": (WIDTH, HIDDEN), "w3": (WIDTH, HIDDEN), "w2": (HIDDEN, WIDTH)}
        self.projections = {
            name: draw_weight(EXPERTS, *shape, seed=seed)
            for seed, (name, shape) in enumerate(shapes.items())
        }

    def load_into(self, layer):
        """Through the engine's own loader, which takes each rank's share."""
        for shard, (values, scales, _) in self.projections.items():
            stack = "w2" if shard == "w2" else "w13"
            for name, stored in (
                (f"{stack}_weight", values),
                (f"{stack}_weight_scale_inv", scales),
            ):
                parameter = getattr(layer, name)
                for expert in range(EXPERTS):
                    parameter.weight_loader(parameter, stored[expert], name, shard, expert)

    def __call__(self, x, ids, factors, limit=torch.inf):
        w1, w3, w2 = (weight[ids.long()] for _, _, weight in self.projections.values())
        gate, up = (torch.einsum("th,tkfh->tkf", x.float(), weight) for weight in (w1, w3))
        hidden = torch.nn.functional.silu(gate.clamp(max=limit)) * up.clamp(-limit, limit)
        return torch.einsum("tk,tkf,tkhf->th", factors, hidden, w2)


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

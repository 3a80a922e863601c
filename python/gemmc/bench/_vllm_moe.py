"""vLLM's own expert layer, routing included, with the plugin's experts and with its Triton ones."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Sequence
from typing import TYPE_CHECKING

from ..jit.autotune._timing import plan_rotation
from . import _moe
from ._work import BenchError, Contender, Shape, Workload, describe

if TYPE_CHECKING:
    from ._data import Pool

DIMENSIONS, SUITES, rows = _moe.DIMENSIONS, _moe.SUITES, _moe.rows

# Each contender's name for `--moe-backend`, and its tolerance.
_BACKENDS = {"gemmc": ("gemmc", _moe.TOLERANCE), "vllm": ("triton", _moe.BF16_GATE_TOLERANCE)}


def workload(shape: Shape, names: Sequence[str], pool: Pool) -> Workload:
    try:
        engine = importlib.import_module("._vllm_layers", __package__)
    except ImportError as error:
        raise BenchError(f"this kind needs vLLM ({describe(error)})") from error
    tokens, experts, h, f = shape
    pairs = tokens * _moe.TOP
    rotation = plan_rotation(
        min(experts, pairs) * 3 * f * h + 4 * tokens * h, rows=pairs, products=pairs * 3 * f * h
    )
    sets = _moe.layers(pool, shape, rotation.sets)
    expected = functools.cache(lambda: _moe.reference(sets[0]))
    contenders = {}
    for name in filter(names.__contains__, _BACKENDS):
        backend, tolerance = _BACKENDS[name]
        layers = engine.ExpertLayers(backend, sets)
        variants = {"default": layers.call}
        if name == "vllm":
            # vLLM has tuned these shapes only for the H200, which has the H100's SMs.
            variants["tuned for an H200"] = layers.call_as_on_h200
        contenders[name] = Contender(variants, expected, tolerance, layers.first_result)
    return Workload(contenders, sets[0].out, rotation)

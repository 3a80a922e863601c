"""Times one token through a Qwen3-8B layer from `checkpoint.from_pretrained`, and through BF16's.

    python tools/engines/decode_in_transformers.py

It needs a Hopper GPU and transformers. The weights are random. An eager call is bound by the host,
and a CUDA graph by the GPU's memory.
"""

from __future__ import annotations

import functools
import json
import statistics
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import safetensors.torch
import torch
import transformers

from gemmc import checkpoint, ops

SIZES = {"hidden_size": 4096, "intermediate_size": 12288, "num_key_value_heads": 8}
_INT4 = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": 128}
FORMATS = {
    "FP8": {"quant_method": "fp8", "weight_block_size": [128, 128]},
    "INT4": {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "config_groups": {"all": {"targets": ["Linear"], "weights": _INT4}},
        "ignore": ["lm_head"],
    },
}
_CALLS, _ROUNDS = 20, 15

Step = Callable[[], object]


def stored(format: str, weight: torch.Tensor) -> dict[str, torch.Tensor]:
    """A layer's tensors in a checkpoint. Those in INT4 have only the weight's shape."""
    n, k = weight.shape
    if format == "FP8":
        values, scales = ops.quantize(weight, block=(128, 128))
        return {"weight": values, "weight_scale_inv": scales.contiguous()}
    words = torch.randint(-(2**31), 2**31, (n, k // 8), dtype=torch.int32)
    return {"weight_packed": words, "weight_scale": weight.new_full((n, k // 128), 0.004)}


def quantized(model: torch.nn.Module, format: str) -> torch.nn.Module:
    tensors = {}
    for name, tensor in model.state_dict().items():
        if name.endswith("_proj.weight"):
            parts = stored(format, tensor).items()
            tensors |= {name.removesuffix("weight") + part: x for part, x in parts}
        else:
            tensors[name] = tensor
    config = model.config.to_dict() | {"quantization_config": FORMATS[format]}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        safetensors.torch.save_file(tensors, Path(folder, "model.safetensors"))
        return checkpoint.from_pretrained(folder, device=model.device)


def steps(device: str = "cuda") -> dict[str, Step]:
    """By format, what takes one token through the layer. Each has run once."""
    config = transformers.Qwen3Config(num_hidden_layers=1, vocab_size=256, **SIZES)
    with torch.device(device):
        plain = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
        x = torch.randn(1, 1, config.hidden_size, dtype=torch.bfloat16)
        angles = plain.model.rotary_emb(x, torch.tensor([[0]]))
    models = {"BF16": plain} | {format: quantized(plain, format) for format in FORMATS}
    found: dict[str, Step] = {}
    for format, model in models.items():
        found[format] = functools.partial(model.model.layers[0], x, position_embeddings=angles)
        found[format]()
    return found


def graph_of(step: Step) -> Step:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    replay: Step = graph.replay
    return replay


def race(calls: Mapping[str, Step]) -> dict[str, float]:
    """The median microseconds of each. They take turns, so that a drifting clock is fair to all."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(_ROUNDS):
        for name, call in calls.items():
            torch.cuda.synchronize()
            begun = time.perf_counter()
            for _ in range(_CALLS):
                call()
            torch.cuda.synchronize()
            times[name].append((time.perf_counter() - begun) * 1e6 / _CALLS)
    return {name: statistics.median(own) for name, own in times.items()}


def report(eager: Mapping[str, Step]) -> None:
    graphs = {format: graph_of(step) for format, step in eager.items()}
    for how, calls in (("Eagerly", eager), ("In a CUDA graph", graphs)):
        print(f"{how}:", ", ".join(f"{name} {us:.0f} µs" for name, us in race(calls).items()))


if __name__ == "__main__":
    with torch.no_grad():
        report(steps())

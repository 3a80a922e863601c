"""Has a small model with experts generate through vLLM, with gemmc's plugin off and then on.

    python tools/engines/generate_in_vllm.py

It needs a Hopper GPU, vLLM and an installed gemmc, and downloads nothing. It prints the tokens a
second of both runs, and how far their logits are from each other and from the model's in FP32. It
fails if the plugin's are the less exact.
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
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple
from unittest import mock

import random_model
import torch

if TYPE_CHECKING:
    from vllm import LLM

# Sequences, tokens in each prompt, and tokens generated for each.
LOADS = ((1, 32, 128), (16, 32, 128), (64, 32, 64), (16, 512, 1))
_PROMPT = 32
# Both runs round activations to FP8, each in its own way, so neither error can be 0.
_MOST_ERROR_RATIO = 1.1


class Run(NamedTuple):
    logits: torch.Tensor
    """[steps, sequences, words]"""
    errors: torch.Tensor
    speeds: list[float]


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
            model.load_weights(random_model.weights(next(model.parameters()).device))

    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(random_model.config()))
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


def prompts(sequences: int, length: int) -> torch.Tensor:
    random = torch.Generator().manual_seed(0)
    return torch.randint(random_model.WORDS, (sequences, length), generator=random)


def generate(engine: LLM, sequences: int, prompt: int, steps: int) -> None:
    from vllm import SamplingParams

    ids = prompts(sequences, prompt)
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
        generate(engine, sequences, _PROMPT, steps)
    return torch.stack(seen[:steps])


def speed(engine: LLM, sequences: int, prompt: int, steps: int) -> float:
    """Tokens a second, in the best of three: those generated, or with one step those read."""
    seconds = []
    for _ in range(3):
        begun = time.perf_counter()
        generate(engine, sequences, prompt, steps)
        seconds.append(time.perf_counter() - begun)
    return sequences * (prompt if steps == 1 else steps) / min(seconds)


def _relative(logits: torch.Tensor, others: torch.Tensor) -> torch.Tensor:
    errors: torch.Tensor = (logits - others).norm(dim=2) / others.norm(dim=2)
    return errors


def errors_of(logits: torch.Tensor) -> torch.Tensor:
    """Of each row, against the FP32 model that has read the same tokens."""
    ids = torch.cat([prompts(logits.shape[1], _PROMPT), logits[:-1].argmax(2).T], 1)
    exact = random_model.logits(ids.cuda())[:, _PROMPT - 1 :]
    return _relative(logits, exact.transpose(0, 1).cpu())


def differences(ours: torch.Tensor, theirs: torch.Tensor) -> torch.Tensor:
    """Of the rows of two runs, until their sequences choose different tokens."""
    same = (ours.argmax(2) == theirs.argmax(2)).cumprod(0).bool()
    return _relative(ours, theirs)[torch.cat([torch.ones_like(same[:1]), same[:-1]])]


def run(plugin: bool) -> Run:
    engine = start(plugin)
    logits = logits_of(engine)
    return Run(logits, errors_of(logits), [speed(engine, *load) for load in LOADS])


def main() -> None:
    runs = []
    for plugin in (False, True):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            runs.append(process.submit(run, plugin).result())
    off, on = runs
    for (sequences, prompt, steps), before, after in zip(LOADS, off.speeds, on.speeds, strict=True):
        print(f"{sequences} x ({prompt} + {steps}) tokens: {before:.0f}/s off, {after:.0f}/s on")
    for pair, errors in (
        ("off against FP32", off.errors),
        ("on against FP32", on.errors),
        ("on against off", differences(on.logits, off.logits)),
    ):
        print(f"Logits, {pair}: {errors.mean():.4f} of a row's norm, at most {errors.max():.4f}")
    if not on.errors.mean() < _MOST_ERROR_RATIO * off.errors.mean():
        sys.exit("the plugin's logits are less exact than vLLM's own")


if __name__ == "__main__":
    main()

"""The cases behind the manual's figures, which `--published` times."""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple

from ._warm_up import Job
from ._work import Case, load_kind


class Part(NamedTuple):
    kind: str
    suites: tuple[str, ...]
    contenders: tuple[str, ...]


_BASELINE = ("baseline",)
_DENSE = ("gemmc", "gemmc_open", "gemmc_constant", "deepgemm", "cublaslt")
_BESIDE_DEEPGEMM, _BESIDE_CUBLAS = ("gemmc", "deepgemm"), ("gemmc", "cublaslt")
_WITH_DROP_IN = ("gemmc", "gemmc_drop_in", "deepgemm")
PARTS = (
    Part("dense", ("baseline", "held-out"), _DENSE),
    Part("between", _BASELINE, ("gemmc_open", "deepgemm", "cublaslt")),
    Part("bf16", _BASELINE, _BESIDE_CUBLAS),
    Part("channel", _BASELINE, _BESIDE_CUBLAS),
    Part("channel_fast", _BASELINE, _BESIDE_CUBLAS),
    Part("mxfp4_fp8", _BASELINE, ("gemmc", "humming")),
    Part("mxfp4_bf16", _BASELINE, ("gemmc", "humming")),
    Part("int4", _BASELINE, ("gemmc", "humming")),
    Part("nvfp4", _BASELINE, ("gemmc", "mxfp4")),
    Part("mxfp4_moe", _BASELINE, ("gemmc", "humming")),
    Part("mxfp8", _BASELINE, ("gemmc", "bf16")),
    Part("int8", _BASELINE, _BESIDE_CUBLAS),
    Part("tf32", _BASELINE, _BESIDE_CUBLAS),
    Part("dgrad", _BASELINE, ("gemmc", "transposed")),
    Part("offsets", _BASELINE, _BESIDE_DEEPGEMM),
    Part("contig", _BASELINE, _WITH_DROP_IN),
    Part("masked", _BASELINE, _WITH_DROP_IN),
    Part("wgrad", _BASELINE, _WITH_DROP_IN),
    Part("mqa", _BASELINE, _BESIDE_DEEPGEMM),
    Part("mqa_top_k", _BASELINE, _BESIDE_DEEPGEMM),
    Part("paged", _BASELINE, _WITH_DROP_IN),
    Part("quantize", _BASELINE, ("gemmc", "torch")),
    Part("argmin", _BASELINE, ("gemmc", "torch")),
    Part("top_k", _BASELINE, ("gemmc", "torch")),
    Part("mlp", _BASELINE, _BESIDE_DEEPGEMM),
    Part("attention", _BASELINE, ("gemmc", "torch")),
    Part("causal", _BASELINE, ("gemmc", "torch")),
    Part("attention_fp8", _BASELINE, ("gemmc", "torch")),
    Part("mla", _BASELINE, ("gemmc", "flashmla")),
    Part("mla_sparse", _BASELINE, ("gemmc", "flashmla")),
    Part("moe", _BASELINE, ("gemmc", "deepgemm", "triton")),
    Part("scales32", _BASELINE, ("gemmc", "triton", "bf16")),
    # Last, as importing vLLM changes settings of PyTorch that other peers depend on.
    Part("vllm_moe", _BASELINE, ("gemmc", "vllm")),
)


def jobs(present: Collection[str]) -> list[Job]:
    """Every case, with those of its contenders that are `present`."""
    return [
        (Case(kind, shape, (suite,)), [name for name in contenders if name in present])
        for kind, suites, contenders in PARTS
        if kind != "vllm_moe" or "vllm" in present
        for suite in suites
        for shape in load_kind(kind).SUITES[suite]
    ]

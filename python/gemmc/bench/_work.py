"""What a kind of work gives the benchmark: cases, contenders and their expected results."""

from __future__ import annotations

import pkgutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol, cast

from ..jit.autotune._timing import Call, Rotation

if TYPE_CHECKING:
    from torch import Tensor

    from ._data import Pool

Shape = tuple[int, ...]

KINDS = {
    "dense": "._dense",
    "between": "._between",
    "bf16": "._bf16",
    "channel": "._channel",
    "channel_fast": "._channel_fast",
    "scales32": "._scales32",
    "mxfp4_fp8": "._four_bit:MXFP4_FP8",
    "mxfp4_bf16": "._four_bit:MXFP4_BF16",
    "int4": "._four_bit:INT4",
    "nvfp4": "._four_bit:NVFP4",
    "mxfp4_moe": "._four_bit:EXPERTS",
    "mxfp8": "._operands:MXFP8",
    "int8": "._operands:INT8",
    "tf32": "._operands:TF32",
    "dgrad": "._operands:INPUT_GRADIENT",
    "wgrad": "._wgrad",
    "contig": "._contig",
    "offsets": "._offsets",
    "masked": "._masked",
    "moe": "._moe",
    "vllm_moe": "._vllm_moe",
    "mqa": "._mqa",
    "mqa_top_k": "._mqa_top_k",
    "paged": "._paged",
    "quantize": "._quantize",
    "argmin": "._argmin",
    "top_k": "._top_k",
    "mlp": "._mlp",
    "attention": "._attention:FULL",
    "causal": "._attention:CAUSAL",
    "attention_fp8": "._attention:FP8",
    "mla": "._attention:MLA",
    "mla_sparse": "._attention:SPARSE",
}

# Every contender's key in the JSON and on the command line, and its heading in tables.
LABELS = {
    "gemmc": "gemmc",
    "gemmc_constant": "gemmc, constant weights",
    "gemmc_open": "gemmc, the README's kernel",
    "gemmc_drop_in": "gemmc's drop-in",
    "deepgemm": "DeepGEMM",
    "cublaslt": "cuBLASLt",
    "flashmla": "FlashMLA",
    "triton": "Triton",
    "vllm": "vLLM's Triton experts",
    "humming": "Humming",
    "torch": "PyTorch",
    "unscaled": "unscaled FP8",
    "bf16": "cuBLAS BF16",
    "mxfp4": "gemmc in MXFP4",
    "transposed": "gemmc on a transposed copy",
}
OURS = ("gemmc", "gemmc_constant", "gemmc_open", "gemmc_drop_in")
PEERS = ("deepgemm", "cublaslt", "flashmla", "triton", "torch", "vllm", "humming")
# These do another job, so they are shown but never count as the fastest peer.
REFERENCES = ("unscaled", "bf16", "mxfp4", "transposed")

# The contenders with DeepGEMM's interface, and the module of each.
DEEPGEMM_MODULES = {"gemmc_drop_in": "gemmc.deep_gemm", "deepgemm": "deep_gemm"}

# Rounding to BF16 alone gives 1.7e-3.
TOLERANCE = 2e-3


class BenchError(Exception):
    """A reason the benchmark cannot run, worded for the person who started it."""


@dataclass(frozen=True)
class Case:
    kind: str
    shape: Shape
    suites: tuple[str, ...]


@dataclass(frozen=True)
class Contender:
    """One library's ways of doing the work, of which the fastest correct one counts."""

    variants: Mapping[str, Call]
    expected: Callable[[], Tensor]
    tolerance: float = TOLERANCE
    result: Callable[[], Tensor] | None = None
    """What to check after call 0, where that is not simply the workload's `output`."""


@dataclass(frozen=True)
class Workload:
    """A case made ready to run. Call 0 of every contender writes `output`."""

    contenders: Mapping[str, Contender]
    output: Tensor
    rotation: Rotation


class Kind(Protocol):
    """A kind's module or an object in it, which must be importable without PyTorch."""

    DIMENSIONS: Sequence[str]
    SUITES: Mapping[str, Sequence[Shape]]

    def rows(self, shape: Shape) -> int:
        """The size that `--m` filters by and that summaries are banded by."""

    def workload(self, shape: Shape, names: Sequence[str], pool: Pool) -> Workload:
        """Operands, and those of the named contenders that can do this kind of work."""


def load_kind(name: str) -> Kind:
    return cast(Kind, pkgutil.resolve_name(f"{__package__}{KINDS[name]}"))


def pdl_variants(module: str) -> dict[str, bool]:
    """The values of `set_pdl` that are worth timing. The drop-in only records the setting."""
    return {"PDL off": False, "PDL on": True} if module == "deep_gemm" else {"default": False}


def describe(error: BaseException) -> str:
    """An exception on one line."""
    return " ".join(f"{type(error).__name__}: {error}".split())

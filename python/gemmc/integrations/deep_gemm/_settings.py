"""DeepGEMM's settings, which hold for the whole process."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import Any

from ...jit._target import default_device, restricted
from ...lang._schedule import count_in
from ...ops._options import switch

_USUAL_ALIGNMENT = 128
_MAX_ALIGNMENT = 2**16


@dataclass
class _Settings:
    num_sms: int | None = None
    alignment: int = _USUAL_ALIGNMENT
    tc_util: int = 100
    pdl: bool = False
    compile_mode: int = 0
    deterministic: bool = os.environ.get("GEMMC_DEEP_GEMM_DETERMINISTIC") != "0"

    def options(self) -> dict[str, Any]:
        """For a call of a kernel or an op."""
        return {"num_sms": self.num_sms, "batch_invariant": self.deterministic}


settings = _Settings()


def _all_sms() -> int:
    return restricted(default_device(None)[0]).sms


def set_num_sms(num_sms: int) -> None:
    """The most SMs that a call uses. 0 means all."""
    most = _all_sms()
    count = count_in("num_sms", num_sms, 0, most)
    settings.num_sms = None if count in (0, most) else count


def get_num_sms() -> int:
    return settings.num_sms or _all_sms()


def use_deterministic_algorithms(enabled: bool) -> None:
    """Whether a row's bits must not depend on M. Turning it off speeds up small products."""
    settings.deterministic = switch(enabled, "enabled")


def get_deterministic_algorithms() -> bool:
    return settings.deterministic


def set_mk_alignment_for_contiguous_layout(alignment: int) -> None:
    """What each contiguous group's first row is a multiple of. The default is 128."""
    settings.alignment = count_in("alignment", alignment, 1, _MAX_ALIGNMENT)


def get_mk_alignment_for_contiguous_layout() -> int:
    return settings.alignment


def get_theoretical_mk_alignment_for_contiguous_layout(expected_m: int | None = None) -> int:
    """On Hopper it does not depend on `expected_m`."""
    return _USUAL_ALIGNMENT


def set_tc_util(percent: int) -> None:
    """Only recorded, as by DeepGEMM on Hopper. 0 means 100."""
    settings.tc_util = count_in("tc_util", percent, 0, 100) or 100


def get_tc_util() -> int:
    return settings.tc_util


def set_pdl(enabled: bool) -> None:
    """Only recorded: each kernel's schedule says whether it starts early, which is always safe."""
    settings.pdl = switch(enabled, "pdl")


def get_pdl() -> bool:
    return settings.pdl


def set_compile_mode(mode: int) -> None:
    """SGLang sets 1 to warm up. FP8 products then also run with their scales laid out to serve."""
    settings.compile_mode = count_in("mode", mode, 0, 1)


def get_compile_mode() -> int:
    return settings.compile_mode


def set_ignore_compile_dims(ignored: bool) -> None:
    """A hint to DeepGEMM's compiler, which has no effect here."""
    switch(ignored, "ignore_compile_dims")


def set_block_size_multiple_of(multiple: int | tuple[int, int]) -> None:
    """A hint for DeepGEMM's choice of tiles, which has no effect here."""
    for size in multiple if isinstance(multiple, tuple | list) else (multiple,):
        count_in("multiple", size, 1, _MAX_ALIGNMENT)

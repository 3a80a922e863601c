"""Puts gemmc's kernels first among those that vLLM chooses from.

vLLM asks each candidate whether it can serve a layer, and goes on to its own if not. It also keeps
the loading of weights, the quantisers that it fuses with norms, and all communication.
"""

from __future__ import annotations

from vllm import envs
from vllm.model_executor.kernels import linear
from vllm.platforms import PlatformEnum, current_platform

from ... import __version__
from . import VARIABLE
from ._vllm_experts import GemmcExperts
from ._vllm_four_bit import GemmcInt4Linear, GemmcMxfp4Linear, GemmcNvfp4Linear, adopt_experts
from ._vllm_linear import GemmcBlockLinear, GemmcChannelLinear


def register() -> None:
    # `register_linear_kernel` appends, and one of vLLM's own would always win.
    for candidates, ours in (
        (linear._POSSIBLE_FP8_BLOCK_KERNELS[PlatformEnum.CUDA], GemmcBlockLinear),
        (linear._POSSIBLE_FP8_KERNELS[PlatformEnum.CUDA], GemmcChannelLinear),
        (linear._POSSIBLE_KERNELS[PlatformEnum.CUDA], GemmcInt4Linear),
        (linear._POSSIBLE_MXFP4_KERNELS[PlatformEnum.CUDA], GemmcMxfp4Linear),
        (linear._POSSIBLE_NVFP4_KERNELS[PlatformEnum.CUDA], GemmcNvfp4Linear),
    ):
        if ours not in candidates:
            candidates.insert(0, ours)
    # Only a platform can offer experts, and a platform plugin would shut out all others.
    backends = {**current_platform.get_moe_backends(), "gemmc": GemmcExperts}
    type(current_platform).get_moe_backends = classmethod(lambda _: backends)
    adopt_experts()
    # These variables are in the key of vLLM's cache of compiled graphs. Without this, it would
    # reuse a graph that was made with the plugin off.
    envs.environment_variables[VARIABLE] = lambda: __version__

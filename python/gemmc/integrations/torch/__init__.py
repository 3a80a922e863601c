"""Makes kernels and layers fit PyTorch. Importing this package does not import PyTorch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from ...jit._kernel import Kernel


def custom_op(
    name: str, kernel: Kernel, /, *, mutates: Sequence[str], **keywords: Any
) -> Callable[..., None]:
    """Registers a kernel with PyTorch as `name`, such as "mine::linear".

    The result takes the kernel's run-time arguments. A tracer sees the custom op, and an eager call
    launches at once. Under `torch.compile`, give scalars as Python numbers, as it takes NumPy's for
    tensors.

    The kernel may be tuned. One with open sizes is one op, which picks its tiles at each call, so
    one graph with a dynamic M serves every M. It shares its kernels with `kernel.precompile`.

    Args:
        mutates: The arguments that the kernel writes. A kernel that writes another is refused
            before it runs.
        keywords: The kernel's constants, `schedule`, `num_sms` and `batch_invariant`, for every
            call.
    """
    from ._kernels import register

    return register(name, kernel, mutates, keywords)

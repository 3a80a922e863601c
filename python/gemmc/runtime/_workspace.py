"""Takes a plan's workspaces from PyTorch's allocator, where the tensors are PyTorch's.

The runtime's own pool would hold memory that PyTorch cannot see. In a CUDA graph it would also put
memory nodes round each call, through which one kernel cannot start before the previous one ends.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any, cast

from .._native import Call, Kernel


class WithTorchMemory:
    """Stands in for a runtime kernel."""

    def __init__(self, inner: Kernel, torch: Any, device: Any) -> None:
        self.inner, self._torch, self._device = inner, torch, device

    def load(self, device: int, /) -> None:
        self.inner.load(device)

    def launch(self, call: Call, num_sms: int | None = None, more: Call | None = None, /) -> None:
        size = self.inner.workspace_bytes(call, more)
        # PyTorch gives freed memory only to later work on the same stream.
        try:
            memory = self._torch.empty(size, dtype=self._torch.uint8, device=self._device)
        except RuntimeError as error:
            # The type stays PyTorch's, which callers catch to retry with a smaller batch.
            raise type(error)(f"cannot allocate {size} bytes of scratch memory: {error}") from None
        self.inner.launch(call, num_sms, more, memory.data_ptr(), size)


def with_scratch(kernel: Kernel, arguments: Sequence[Any]) -> Kernel:
    """What to launch for calls like that with `arguments`."""
    torch = sys.modules.get("torch")
    tensors = [value for value in arguments if torch and isinstance(value, torch.Tensor)]
    if not tensors or not isinstance(kernel, Kernel):
        return kernel
    return cast(Kernel, WithTorchMemory(kernel, torch, tensors[0].device))

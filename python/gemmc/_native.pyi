from collections.abc import Callable
from typing import Any, final

from ._types import Argument

@final
class Call:
    @property
    def key(self) -> bytes:
        """Each argument's kind, dtype, sizes, strides, device and address modulo 16."""

    @property
    def arguments(self) -> tuple[Argument, ...]:
        """One for each value given to `bind`, None included."""

    @property
    def has_dlpack(self) -> bool:
        """Whether a value is known only through DLPack."""

    @property
    def has_read_only(self) -> bool: ...

@final
class Scratch:
    @property
    def address(self) -> int: ...

@final
class Kernel:
    def launch(
        self,
        call: Call,
        num_sms: int | None = None,
        more: Call | None = None,
        workspace: int = ...,
        workspace_bytes: int = ...,
        /,
    ) -> None:
        """Checks the guards and launches with the arguments that are not None, then `more`'s.

        `workspace` is the address of memory for the plan's workspaces.
        """

    def workspace_bytes(self, call: Call, more: Call | None, /) -> int: ...
    def load(self, device: int, /) -> None:
        """Loads the code onto a GPU now, instead of at the first launch."""

def allocate(device: int, size: int, stream: int, stream_owner: object, /) -> Scratch:
    """GPU memory in the order of `stream`, on which it is freed when the result is dropped."""

def bind(*arguments: object) -> Call: ...
def bind_matrices(*arguments: object) -> Call:
    """As `bind` of each tensor's `view(-1, width)`, at no cost. One with no such view is kept."""

def retype(call: Call, layout: Call, /) -> Call:
    """The memory of `call`'s tensors, read as those of `layout` are. That has no None."""

def create_kernel(plan: str, ptx: str, cubin: bytes | None, /) -> Kernel: ...
def device_count() -> int: ...
def query_device(index: int, /) -> tuple[str, int, int, int, int, int]:
    """Describes a Hopper GPU, and raises DeviceError for any other.

    Gives its name, SMs, shared memory, clock in kHz, memory's bytes a second, and bytes of L2.
    """

def install(
    argument: type[Argument],
    errors: tuple[type[Exception], ...],
    emulation: Callable[[], tuple[int, int] | None],
    reader_for: Callable[[type], tuple[str, Any]],
    dtype_name: Callable[[Any], str],
    current_stream: Callable[[int], int],
    /,
) -> None:
    """Gives the extension what is easier to write in Python. See python/native/Hooks.h."""

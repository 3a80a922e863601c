"""The exceptions that gemmc raises."""

from typing import Literal, NamedTuple


class Refusal(NamedTuple):
    """Why a correct kernel does not fit."""

    kind: Literal["shared_memory", "registers", "threads", "cluster", "tiling", "schedule"]
    needed: int
    available: int
    field: str


class Error(Exception):
    """The base of every gemmc error."""

    __module__ = "gemmc"


class CompileError(Error):
    """A kernel or its schedule cannot be compiled. The message names the source line."""

    __module__ = "gemmc"

    def __init__(self, *args: object, _refusal: Refusal | None = None) -> None:
        super().__init__(*args)
        self._refusal = _refusal
        """Set if other tiles or another schedule might compile."""


class ArgumentError(Error, ValueError):
    """A call was refused before anything ran. The message names the argument."""

    __module__ = "gemmc"


class DeviceError(Error):
    """There is no driver or no Hopper GPU, or the driver reported a failure."""

    __module__ = "gemmc"


class EmulationError(Error):
    """The emulator found a race, a deadlock, a stray access or an unknown instruction."""

    __module__ = "gemmc"

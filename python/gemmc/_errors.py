"""The exceptions that gemmc raises."""

import re


class Error(Exception):
    """The base of every gemmc error."""

    __module__ = "gemmc"


class CompileError(Error):
    """A kernel or its schedule cannot be compiled. The message names the source line."""

    __module__ = "gemmc"

    @property
    def _spills(self) -> bool:
        """Whether the kernel ran out of registers, which a smaller tile may cure."""
        # Short of registers, ptxas spills, or else serializes or refuses the MMAs.
        return bool(re.search(r"error: .*(spills|ptxas objects: \(C7(511|512|602)\))", str(self)))


class ArgumentError(Error, ValueError):
    """A call was refused before anything ran. The message names the argument."""

    __module__ = "gemmc"


class DeviceError(Error):
    """There is no driver or no Hopper GPU, or the driver reported a failure."""

    __module__ = "gemmc"


class EmulationError(Error):
    """The emulator found a race, a deadlock, a stray access or an unknown instruction."""

    __module__ = "gemmc"

"""Finds a kernel's fastest constants and schedule. Run `python -m gemmc.tune --help`."""

from ..jit.autotune._autotuned import Autotuned, autotune
from ..jit.autotune._search import Trial

__all__ = ["Autotuned", "Trial", "autotune"]

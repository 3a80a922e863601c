"""Finds a kernel's fastest constants and schedule. Run `python -m gemmc.tune --help`."""

from ._autotuned import Autotuned, autotune
from ._search import Trial

__all__ = ["Autotuned", "Trial", "autotune"]

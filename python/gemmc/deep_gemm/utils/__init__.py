"""DeepGEMM's layout and cast utilities."""

from ...integrations.deep_gemm._real import attribute as _real_attribute
from . import layout, math
from .layout import *  # noqa: F403
from .math import *  # noqa: F403

__all__ = ["layout", "math"]
__all__ += layout.__all__
__all__ += math.__all__

# Last, or importing a submodule above would look for it in a real DeepGEMM.
__getattr__ = _real_attribute

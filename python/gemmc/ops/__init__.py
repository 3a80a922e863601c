"""Ready-made operations on PyTorch tensors, or under `gemmc.emulate()` on CPU data."""

from ._dense import precompile, scaled_mm
from ._grouped import grouped_scaled_mm
from ._indexer import indexer_logits, paged_indexer_logits
from ._moe import moe
from ._quantize import quantize
from ._training import weight_gradient

__all__ = [
    "grouped_scaled_mm",
    "indexer_logits",
    "moe",
    "paged_indexer_logits",
    "precompile",
    "quantize",
    "scaled_mm",
    "weight_gradient",
]

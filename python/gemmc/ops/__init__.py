"""Ready-made operations on PyTorch tensors, or under `gemmc.emulate()` on CPU data."""

from .._torch import traceable
from . import _dense, _grouped, _indexer, _moe, _quantize, _training
from ._dense import precompile

grouped_scaled_mm = traceable(_grouped.grouped_scaled_mm)
indexer_logits = traceable(_indexer.indexer_logits)
moe = traceable(_moe.moe)
paged_indexer_logits = traceable(_indexer.paged_indexer_logits)
paged_indexer_shares = traceable(_indexer.paged_indexer_shares)
quantize = traceable(_quantize.quantize)
scaled_mm = traceable(_dense.scaled_mm)
weight_gradient = traceable(_training.weight_gradient)

__all__ = [
    "grouped_scaled_mm",
    "indexer_logits",
    "moe",
    "paged_indexer_logits",
    "paged_indexer_shares",
    "precompile",
    "quantize",
    "scaled_mm",
    "weight_gradient",
]

"""Ready-made operations on PyTorch tensors, or under `gemmc.emulate()` on CPU data."""

from . import _dense, _grouped, _indexer, _layers, _linear, _moe, _quantize, _top_k, _training
from ._dense._precompile import precompile
from ._indexer import _selecting
from ._op import traceable as _traceable

add_norm_quantize = _traceable(_layers.add_norm_quantize)
gated_mlp = _traceable(_layers.gated_mlp)
grouped_scaled_mm = _traceable(_grouped.grouped_scaled_mm)
indexer_logits = _traceable(_indexer.indexer_logits)
indexer_top_k = _traceable(_selecting.indexer_top_k)
linear = _traceable(_linear.linear)
moe = _traceable(_moe.moe)
paged_indexer_logits = _traceable(_indexer.paged_indexer_logits)
paged_indexer_shares = _traceable(_indexer.paged_indexer_shares)
quantize = _traceable(_quantize.quantize)
scaled_mm = _traceable(_dense.scaled_mm)
top_k = _traceable(_top_k.top_k)
weight_gradient = _traceable(_training.weight_gradient)

__all__ = [
    "add_norm_quantize",
    "gated_mlp",
    "grouped_scaled_mm",
    "indexer_logits",
    "indexer_top_k",
    "linear",
    "moe",
    "paged_indexer_logits",
    "paged_indexer_shares",
    "precompile",
    "quantize",
    "scaled_mm",
    "top_k",
    "weight_gradient",
]

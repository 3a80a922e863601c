"""Sharding rules for a linear layer whose tensors are DTensors, as under tensor parallelism.

Each rank quantises and multiplies its own shards, so the rules are those of the whole layer, and
not of each op inside it. Along each dimension of the device mesh:

    weight         input                    result
    Shard(0)       Replicate                Shard(-1)        column parallel
    Shard(1)       Shard(-1)                Partial          row parallel
    Replicate      Shard(d) of the batch    Shard(d)         data or sequence parallel
    Replicate      Replicate                Replicate

An input that is placed otherwise is redistributed first. The weight never moves.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from ..._errors import ArgumentError

_Linear = Callable[
    [torch.Tensor, torch.Tensor, torch.Tensor | None, torch.Tensor | None], torch.Tensor
]


class _Rule(NamedTuple):
    """The placements along one dimension of the mesh."""

    x: Placement
    result: Placement
    bias: Placement
    x_gradient: Placement
    weight_gradient: Placement
    bias_gradient: Placement


def _rule(weight: Placement, x: Placement, last: int) -> _Rule:
    whole, summed = Replicate(), Partial()
    if weight == Shard(0):
        return _Rule(whole, Shard(last), weight, summed, weight, weight)
    if weight == Shard(1):
        return _Rule(Shard(last), summed, whole, Shard(last), weight, whole)
    if weight != whole:
        raise ArgumentError(f"a weight must be Shard(0), Shard(1) or Replicate(), not {weight!r}")
    if x in [Shard(dim) for dim in range(last)]:
        return _Rule(x, x, whole, x, summed, summed)
    return _Rule(*[whole] * len(_Rule._fields))


def on_shards(
    linear: _Linear,
    x: DTensor,
    weight: DTensor,
    scale: DTensor | None,
    bias: DTensor | None,
) -> DTensor:
    """Applies `linear(x, weight, scale, bias)` to each rank's shards."""
    given = {"the input": x, "the weight": weight, "the scale": scale, "the bias": bias}
    for name, tensor in given.items():
        if not isinstance(tensor, DTensor | None):
            raise ArgumentError(f"{name} must be a DTensor, as the layer's other tensors are")
    mesh = weight.device_mesh
    if x.device_mesh != mesh:
        raise ArgumentError(f"the input is on {x.device_mesh}, but the weight on {mesh}")
    if scale is not None:
        if any(each != Replicate() for each in (*weight.placements, *scale.placements)):
            raise ArgumentError(
                "a quantised weight cannot be a sharded DTensor; give each rank a QuantizedLinear "
                "of its own blocks"
            )
        scale = scale.to_local()

    pairs = zip(weight.placements, x.placements, strict=True)
    rules = [_rule(*pair, x.dim() - 1) for pair in pairs]
    of_x, of_result, of_bias, to_x, to_weight, to_bias = zip(*rules, strict=True)
    # Every rank would add the bias to its part of a sum, so it waits for the whole.
    is_partial = Partial() in of_result
    local = linear(
        x.redistribute(mesh, of_x).to_local(grad_placements=to_x),
        weight.to_local(grad_placements=to_weight),
        scale,
        None
        if bias is None or is_partial
        else bias.redistribute(mesh, of_bias).to_local(grad_placements=to_bias),
    )
    # Shards may differ in size, so they do not tell the result's.
    shape = (*x.shape[:-1], weight.shape[0])
    strides = tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))
    result = DTensor.from_local(local, mesh, of_result, shape=torch.Size(shape), stride=strides)
    return result + bias.to(result.dtype) if bias is not None and is_partial else result
